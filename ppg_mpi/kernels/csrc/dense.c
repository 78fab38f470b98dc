// The encoder's dense layer, on tensors in torch's layout. Torch's own matrix product repacks the weights at
// every call, which for small batches costs more than the arithmetic. Each result is summed in one fixed
// order, whatever the batch size and the number of threads.

#include "dense.h"
#include "encoder/counts.h"
#include "encoder/matmul.h"
#include "threads.h"

#define ROWS 4
#define COLUMNS (SUMS / ROWS)
#define STRIP (COLUMNS * LANES) // Inputs that the backward pass takes at a time.
// Strips that are processed together, so that memory is read and written in long runs.
#define PANEL (256 / STRIP)
#define DEPTH 64                // Rows of a strip that are copied together.
#define FRAMES 32               // Frames that stay in cache while the weights stream past.

typedef struct {
    int64_t frames, inputs, outputs;
    const float *x, *weight; // [frame][input] and [output][input]
    float *y;                // [frame][output]: the result, or its gradient.
    float *d_x, *d_weight;
} Dense;

INLINE vec load_some(const float *from, int64_t count) {
    if (count >= LANES) return load(from);
    vec value = {0};
    for (int lane = 0; lane < count; lane++) value[lane] = from[lane];
    return value;
}

INLINE void store_some(float *to, vec value, int64_t count) {
    if (count >= LANES) store(to, value);
    else
        for (int lane = 0; lane < count; lane++) to[lane] = value[lane];
}

INLINE float add_lanes(vec value) {
    typedef float quad __attribute__((vector_size(16)));
    union {
        vec whole;
        quad quads[LANES / 4];
    } parts = {value};
    quad sum = parts.quads[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += parts.quads[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE void add_products(vec sums[SUMS], const float *x[ROWS], const float *weight[COLUMNS], int64_t i,
                         int count) {
    vec weights[COLUMNS];
    UNROLL for (int c = 0; c < COLUMNS; c++) weights[c] = load_some(weight[c] + i, count);
    UNROLL for (int r = 0; r < ROWS; r++) {
        vec input = load_some(x[r] + i, count);
        UNROLL for (int c = 0; c < COLUMNS; c++) sums[r * COLUMNS + c] += input * weights[c];
    }
}

// Computes a block of ROWS frames by COLUMNS outputs. Where the block extends past an edge, it repeats the
// last row and discards those results.
NOINLINE void dot_block(const Dense *job, int64_t frame, int64_t output) {
    const float *x[ROWS], *weight[COLUMNS];
    UNROLL for (int r = 0; r < ROWS; r++) x[r] = job->x + smaller(frame + r, job->frames - 1) * job->inputs;
    UNROLL for (int c = 0; c < COLUMNS; c++)
        weight[c] = job->weight + smaller(output + c, job->outputs - 1) * job->inputs;
    vec sums[SUMS] = {0};
    // Add the partial last vector first, while the sums are zero. The compiler fuses its multiply and add for
    // only some rows, and onto a sum of zero both forms round alike.
    int64_t whole = job->inputs / LANES * LANES;
    if (whole < job->inputs) add_products(sums, x, weight, whole, job->inputs - whole);
    for (int64_t i = 0; i < whole; i += LANES) add_products(sums, x, weight, i, LANES);
    UNROLL for (int s = 0; s < SUMS; s++)
        if (frame + s / COLUMNS < job->frames && output + s % COLUMNS < job->outputs)
            job->y[(frame + s / COLUMNS) * job->outputs + output + s % COLUMNS] = add_lanes(sums[s]);
}

static void forward_part(void *argument, int part, int parts) {
    const Dense *job = argument;
    int64_t blocks = ceil_div(job->outputs, COLUMNS);
    for (int64_t first = 0; first < job->frames; first += FRAMES)
        for (int64_t block = part_start(blocks, part, parts); block < part_start(blocks, part + 1, parts);
             block++)
            for (int64_t frame = first; frame < smaller(first + FRAMES, job->frames); frame += ROWS)
                dot_block(job, frame, block * COLUMNS);
}

// Writes a * strip to `rows` rows of `out`, or adds it if `gain` is set. The rows are `stride` apart and
// `width` wide.
INLINE void multiply_rows(int rows, int depth, Scalars a, const vec *strip, int gain, float *out,
                          int64_t stride, int64_t width) {
    vec sums[SUMS] = {0};
    multiply_add(sums, rows, COLUMNS, depth, a, (Vectors){strip, 1, COLUMNS});
    UNROLL for (int s = 0; s < rows * COLUMNS; s++) {
        int column = s % COLUMNS * LANES;
        float *to = out + s / COLUMNS * stride + column;
        store_some(to, gain ? sums[s] + load_some(to, width - column) : sums[s], width - column);
    }
}

// Computes out = a b for `strips` strips of columns, starting at column `first`. The rows of b are copied,
// because they are often a power of two apart and would evict one another from the cache.
NOINLINE void multiply_panel(int64_t rows, int64_t depth, int64_t columns, int64_t first, int strips, Scalars a,
                             const float *b, float *out) {
    vec panel[PANEL][DEPTH * COLUMNS + 1];
    for (int64_t done = 0; done == 0 || done < depth; done += DEPTH) {
        int steps = smaller(DEPTH, depth - done);
        for (int step = 0; step < steps; step++)
            for (int v = 0; v < strips * COLUMNS; v++) {
                const float *from = b + (done + step) * columns + first + v * LANES;
                __builtin_prefetch(from + ROWS * columns, 0, 2);
                panel[v / COLUMNS][step * COLUMNS + v % COLUMNS] = load_some(from, columns - first - v * LANES);
            }
        for (int64_t row = 0; row < rows; row += row + ROWS <= rows ? ROWS : 1) {
            Scalars some = {a.start + row * a.row + done * a.step, a.row, a.step};
            for (int s = 0; s < strips; s++) {
                int64_t column = first + s * STRIP, width = columns - column;
                float *to = out + row * columns + column;
                UNROLL for (int r = ROWS; r < 2 * ROWS; r++) __builtin_prefetch(to + r * columns, 1, 2);
                if (row + ROWS <= rows) multiply_rows(ROWS, steps, some, panel[s], done > 0, to, columns, width);
                else multiply_rows(1, steps, some, panel[s], done > 0, to, columns, width);
            }
        }
    }
}

static void backward_part(void *argument, int part, int parts) {
    const Dense *job = argument;
    int64_t strips = ceil_div(job->inputs, STRIP);
    Scalars by_frame = {job->y, job->outputs, 1}, by_output = {job->y, 1, job->outputs};
    int64_t end = part_start(strips, part + 1, parts);
    for (int64_t s = part_start(strips, part, parts); s < end; s += PANEL) {
        int count = smaller(PANEL, end - s);
        multiply_panel(job->frames, job->outputs, job->inputs, s * STRIP, count, by_frame, job->weight, job->d_x);
        multiply_panel(job->outputs, job->frames, job->inputs, s * STRIP, count, by_output, job->x, job->d_weight);
    }
}

EXPORT void KERNEL(dense_forward)(int64_t frames, int64_t inputs, int64_t outputs, const float *x,
                                  const float *weight, float *y, int threads) {
    run_parts(forward_part, &(Dense){frames, inputs, outputs, x, weight, y}, threads);
}

// d_x = d_y weight, and d_weight = d_y^T x
EXPORT void KERNEL(dense_backward)(int64_t frames, int64_t inputs, int64_t outputs, const float *x,
                                   const float *weight, float *d_y, float *d_x, float *d_weight,
                                   int threads) {
    run_parts(backward_part, &(Dense){frames, inputs, outputs, x, weight, d_y, d_x, d_weight}, threads);
}
