// A convolution's weights: from torch's layout to the kernel's, and their gradient back.
#pragma once

#include "maps.h"
#include "winograd.h"

#define TAPS 9
#define GATHERED 16

typedef float lone_float __attribute__((may_alias));

// Offsets and sizes count vectors.
typedef struct {
    int inputs, outputs, in_blocks, out_blocks;
    ptrdiff_t size;    // Of the filters, which are [point][out block][input], and so of their gradient.
    ptrdiff_t filters; // In the packed weights; the bias follows. Gradient sums have the same layout.
    ptrdiff_t flipped; // In the packed weights: the filters of the input gradient, [point][in block][output].
    ptrdiff_t source;  // In the packed weights: a copy of the weight that they were made from.
} Conv;

INLINE ptrdiff_t count_weights(const Conv *conv) { return (ptrdiff_t)conv->outputs * conv->inputs * TAPS; }
INLINE ptrdiff_t bias_offset(const Conv *conv) { return conv->filters + conv->size; }

static void transform_filter(vec taps[3][3], vec *points, ptrdiff_t step) {
    vec half[SPAN][3];
    UNROLL for (int y = 0; y < 3; y++) taps_to_points(taps[y], &half[0][y], 3);
    UNROLL for (int x = 0; x < SPAN; x++) taps_to_points(half[x], points + x * SPAN * step, step);
}

// The input gradient is a convolution too: `flip` turns each filter half round, and swaps inputs and outputs.
static void pack_filters(const Conv *conv, const float *weight, int flip, vec *filters) {
    int inputs = flip ? conv->outputs : conv->inputs, outputs = flip ? conv->inputs : conv->outputs;
    ptrdiff_t depth = ceil_div(inputs, LANES) * LANES;
    for (int block = 0; block * LANES < outputs; block++)
        // Some inputs at a time: a vector that was just written lane by lane is slow to read.
        for (int first = 0; first < inputs; first += GATHERED) {
            vec taps[GATHERED][3][3] = {0};
            int count = smaller(GATHERED, inputs - first);
            for (int lane = 0; lane < smaller(LANES, outputs - block * LANES); lane++)
                for (ptrdiff_t i = 0, output = block * LANES + lane; i < count; i++) {
                    const float *from = weight + TAPS * (flip ? (first + i) * outputs + output : output * inputs + first + i);
                    UNROLL for (int tap = 0; tap < TAPS; tap++)
                        ((lone_float *)&taps[i][tap / 3][tap % 3])[lane] = from[flip ? TAPS - 1 - tap : tap];
                }
            for (int i = 0; i < count; i++)
                transform_filter(taps[i], filters + block * depth + first + i, conv->size / POINTS);
        }
}

// The sums are the gradient of the flipped filters, at Winograd's points.
static void unpack_filter_gradient(const Conv *conv, const vec *sums, float *gradient) {
    ptrdiff_t step = conv->size / POINTS;
    for (int block = 0; block < conv->out_blocks; block++)
        for (int input = 0; input < conv->inputs; input++) {
            ptrdiff_t first = conv->filters + (ptrdiff_t)block * conv->in_blocks * LANES + input;
            vec column[SPAN], half[3][SPAN], taps[3][3];
            for (int x = 0; x < SPAN; x++) {
                UNROLL for (int y = 0; y < SPAN; y++) column[y] = sums[first + (x * SPAN + y) * step];
                points_to_taps(column, &half[0][x], SPAN);
            }
            UNROLL for (int y = 0; y < 3; y++) points_to_taps(half[y], taps[y], 1);
            for (int lane = 0; lane < smaller(LANES, conv->outputs - block * LANES); lane++) {
                float *to = gradient + ((ptrdiff_t)(block * LANES + lane) * conv->inputs + input) * TAPS;
                UNROLL for (int tap = 0; tap < TAPS; tap++) to[TAPS - 1 - tap] = taps[tap / 3][tap % 3][lane];
            }
        }
}

static void unpack_bias_gradient(const Conv *conv, const vec *sums, float *gradient) {
    for (int output = 0; output < conv->outputs; output++)
        gradient[output] = sums[bias_offset(conv) + output / LANES][output % LANES];
}
