// 3 x 3 convolutions by Winograd's method: at each of the 36 points, one matrix product over the channels.
#pragma once

#include "filters.h"
#include "matmul.h"
#include "tiles.h"
#include "zeros.h"

// What one thread's convolutions work with.
typedef struct {
    const vec *packed;
    vec *sums;
    Points *points, *input_points;
} Workbench;

// products[tile][output] = sum over inputs of points[tile][input] * filters[input][output]
INLINE void apply_columns(Points *points, int point, int tiles, int in_blocks, const vec *filters, int first,
                          int columns) {
    int rows = smaller(SUMS / columns, BATCH), depth = in_blocks * LANES;
    for (int tile = 0; tile < tiles; tile += rows) {
        vec sums[SUMS] = {0};
        for (int block = 0; block < in_blocks; block++)
            multiply_add(sums, rows, columns, LANES, (Scalars){(float *)&points[block][point + 1][tile], LANES, 1},
                         (Vectors){filters + first * depth + block * LANES, depth, 1});
        UNROLL for (int i = 0; i < rows * columns; i++) points[first + i % columns][point][tile + i / columns] = sums[i];
    }
}

INLINE void apply_filters(Points *points, int point, int tiles, int in_blocks, int out_blocks, const vec *filters) {
    filters += (ptrdiff_t)point * out_blocks * in_blocks * LANES;
    int block = 0;
    for (; block + 2 <= out_blocks; block += 2) apply_columns(points, point, tiles, in_blocks, filters, block, 2);
    if (block < out_blocks) apply_columns(points, point, tiles, in_blocks, filters, block, 1);
}

// gradient[input][output] += sum over tiles of input_points[tile][input] * points[tile][output]
INLINE void correlate_columns(const Workbench *bench, int point, int tiles, int in_blocks, vec *gradient, int first,
                              int columns) {
    int rows = smaller(SUMS / columns, LANES), depth = in_blocks * LANES;
    Vectors outputs = {bench->points[first][point + 1], sizeof(Points) / sizeof(vec), 1};
    for (int input = 0; input < depth; input += rows) {
        Scalars inputs = {(float *)bench->input_points[input / LANES][point + 1] + input % LANES, 1, LANES};
        vec sums[SUMS] = {0}, *to = gradient + first * depth + input;
        multiply_add(sums, rows, columns, tiles, inputs, outputs);
        UNROLL for (int i = 0; i < rows * columns; i++) to[i % columns * depth + i / columns] += sums[i];
    }
}

INLINE void correlate(const Workbench *bench, int point, int tiles, int in_blocks, int out_blocks, vec *gradient) {
    gradient += (ptrdiff_t)point * out_blocks * in_blocks * LANES;
    int block = 0;
    for (; block + 2 <= out_blocks; block += 2) correlate_columns(bench, point, tiles, in_blocks, gradient, block, 2);
    if (block < out_blocks) correlate_columns(bench, point, tiles, in_blocks, gradient, block, 1);
}

NOINLINE void forward_products(const Workbench *bench, const Conv *conv, const Batch *batch, const Map *upcoming) {
    for (int point = 0; point < POINTS; point++) {
        prefetch_share(upcoming, batch, point);
        apply_filters(bench->points, point, batch->count, conv->in_blocks, conv->out_blocks, bench->packed + conv->filters);
    }
}

NOINLINE void backward_products(const Workbench *bench, const Conv *conv, int tiles, const Map *upcoming, const Batch *upcoming_batch) {
    for (int point = 0; point < POINTS; point++) {
        prefetch_share(upcoming, upcoming_batch, point);
        correlate(bench, point, tiles, conv->in_blocks, conv->out_blocks, bench->sums + conv->filters);
        apply_filters(bench->points, point, tiles, conv->out_blocks, conv->in_blocks, bench->packed + conv->flipped);
    }
}

// out = conv(rectify ? relu(in) : in) + skip, where skip may be NULL.
INLINE void conv_forward(const Workbench *bench, const Conv *conv, int frames, const Map *in, int rectify,
                         const Map *skip, const Map *out) {
    const vec *bias = bench->packed + bias_offset(conv);
    for (Batch batch = {0}; next_batch(&batch, &in->grid, frames);) {
        read_inputs(in, rectify, &batch, bench->points, NULL);
        forward_products(bench, conv, &batch, out);
        write_outputs(out, &batch, bench->points, bias, NULL, skip);
    }
    clear_overhang(out, frames);
    if (all_zero(bias, conv->out_blocks)) restore_zeros(in, rectify, skip, out, frames);
}

// d_in = the gradient that d_out sends back through conv_forward's `in`, plus d_skip, which may be NULL.
// It is d_out convolved with the flipped filters, so d_out's points serve the filters' gradient as well.
// `next_in`, which may be absent, is a map of the same shape that the next call will read.
INLINE void conv_backward(const Workbench *bench, const Conv *conv, int frames, const Map *in, int rectify,
                          const Map *d_out, const Map *d_skip, const Map *d_in, const Map *next_in) {
    Batch first = {0};
    next_batch(&first, &in->grid, frames);
    for (Batch batch = first, ahead = first; batch.count; batch = ahead) {
        int more = next_batch(&ahead, &in->grid, frames);
        read_inputs(d_out, 0, &batch, bench->points, bench->sums + bias_offset(conv));
        read_outputs(in, rectify, &batch, bench->input_points);
        backward_products(bench, conv, batch.count, more ? in : next_in, more ? &ahead : &first);
        write_outputs(d_in, &batch, bench->points, NULL, rectify ? in : NULL, d_skip);
    }
    clear_overhang(d_in, frames);
}
