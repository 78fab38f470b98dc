// Converts a convolution's weights from torch's layout to the kernel's, and their gradient back again.
#pragma once

#include "maps.h"
#include "winograd.h"

#define TAPS 9

typedef float lone_float __attribute__((may_alias));

// A convolution's shape and its offsets in the buffers. Offsets and sizes count vectors.
typedef struct {
    int inputs, outputs, in_blocks, out_blocks;
    ptrdiff_t size; // The size of the filters, [point][out block][input], and of their gradient.
    // The filters' offset in the packed weights, and in the gradient sums. The bias follows them.
    ptrdiff_t filters;
    // The offset of the flipped filters for the input gradient, [point][in block][output].
    ptrdiff_t flipped;
    ptrdiff_t source; // The offset of a copy of torch's weight, which shows when repacking is needed.
} Conv;

INLINE ptrdiff_t count_weights(const Conv *conv) { return (ptrdiff_t)conv->outputs * conv->inputs * TAPS; }
INLINE ptrdiff_t bias_offset(const Conv *conv) { return conv->filters + conv->size; }

// Loads floats that are `step` apart into the first `lanes` lanes. The other lanes are zero.
INLINE vec gather(const float *from, ptrdiff_t step, int lanes) {
    vec value = {0};
    if (lanes == LANES) UNROLL for (int lane = 0; lane < LANES; lane++) value[lane] = from[lane * step];
    else for (int lane = 0; lane < lanes; lane++) value[lane] = from[lane * step];
    return value;
}

INLINE void transform_filter(vec taps[3][3], vec *points, ptrdiff_t step) {
    vec half[SPAN][3];
    UNROLL for (int y = 0; y < 3; y++) taps_to_points(taps[y], &half[0][y], 3);
    UNROLL for (int x = 0; x < SPAN; x++) taps_to_points(half[x], points + x * SPAN * step, step);
}

// A layer's Winograd points are often a power of two apart in memory, and would evict one another from the
// cache. So they pass through this buffer, and each point is read or written in one contiguous run.
typedef vec Run[POINTS][LANES + 1];

// Prefetches the i-th vector of every point's run, so that the loads overlap with computing the transforms.
INLINE void prefetch_runs(const vec *first, ptrdiff_t step, int i) {
    const int per_line = 64 / sizeof(vec);
    for (int point = i % per_line; point < POINTS; point += per_line) __builtin_prefetch(first + point * step + i, 0, 2);
}

// Transforms the weights to Winograd's points. For the input gradient, which is also a convolution, `flip`
// rotates each filter by 180 degrees and swaps inputs with outputs.
static void pack_filters(const Conv *conv, const float *weight, int flip, vec *filters) {
    int inputs = flip ? conv->outputs : conv->inputs, outputs = flip ? conv->inputs : conv->outputs;
    ptrdiff_t depth = ceil_div(inputs, LANES) * LANES, step = conv->size / POINTS;
    ptrdiff_t by_input = flip ? TAPS * outputs : TAPS, by_output = flip ? TAPS : TAPS * inputs;
    for (int block = 0; block * LANES < outputs; block++)
        for (int first = 0; first < inputs; first += LANES) {
            Run run;
            vec *to = filters + block * depth + first;
            for (int i = 0; i < LANES; i++) {
                prefetch_runs(to + LANES, step, i);
                int lanes = first + i < inputs ? smaller(LANES, outputs - block * LANES) : 0;
                const float *from = weight + block * LANES * by_output + (first + i) * by_input;
                vec taps[3][3];
                UNROLL for (int tap = 0; tap < TAPS; tap++)
                    taps[tap / 3][tap % 3] = gather(from + (flip ? TAPS - 1 - tap : tap), by_output, lanes);
                transform_filter(taps, &run[0][i], LANES + 1);
            }
            for (int point = 0; point < POINTS; point++)
                UNROLL for (int i = 0; i < LANES; i++) to[point * step + i] = run[point][i];
        }
}

// Converts `sums`, the gradient of the flipped filters at Winograd's points, to torch's layout.
static void unpack_filter_gradient(const Conv *conv, const vec *sums, float *gradient) {
    ptrdiff_t step = conv->size / POINTS, by_output = (ptrdiff_t)conv->inputs * TAPS;
    for (int block = 0; block < conv->out_blocks; block++)
        for (int first = 0; first < conv->inputs; first += LANES) {
            Run run;
            vec taps[LANES][3][3];
            int count = smaller(LANES, conv->inputs - first);
            const vec *from = sums + conv->filters + (ptrdiff_t)block * conv->in_blocks * LANES + first;
            for (int point = 0; point < POINTS; point++)
                UNROLL for (int i = 0; i < LANES; i++) run[point][i] = from[point * step + i];
            for (int i = 0; i < count; i++) {
                prefetch_runs(from + LANES, step, i);
                vec column[SPAN], half[3][SPAN];
                UNROLL for (int x = 0; x < SPAN; x++) {
                    UNROLL for (int y = 0; y < SPAN; y++) column[y] = run[x * SPAN + y][i];
                    points_to_taps(column, &half[0][x], SPAN);
                }
                UNROLL for (int y = 0; y < 3; y++) points_to_taps(half[y], taps[i][y], 1);
            }
            for (int lane = 0; lane < smaller(LANES, conv->outputs - block * LANES); lane++) {
                float *to = gradient + (block * LANES + lane) * by_output + first * TAPS;
                for (int i = 0; i < count; i++)
                    UNROLL for (int tap = 0; tap < TAPS; tap++)
                        to[i * TAPS + TAPS - 1 - tap] = ((lone_float *)&taps[i][tap / 3][tap % 3])[lane];
            }
        }
}

static void unpack_bias_gradient(const Conv *conv, const vec *sums, float *gradient) {
    for (int output = 0; output < conv->outputs; output++)
        gradient[output] = sums[bias_offset(conv) + output / LANES][output % LANES];
}
