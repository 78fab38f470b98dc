// The matrix products of a batch of tiles: at each of Winograd's 36 points, one product over the channels.
#pragma once

#include "filters.h"
#include "matmul.h"
#include "tiles.h"

// The buffers that one thread's convolutions use.
typedef struct {
    const vec *packed;
    vec *sums;
    Points *points, *input_points;
} Workbench;

typedef struct {
    int tiles, in_blocks, out_blocks;
} Sizes;

// Above 32 x 32 channels, a layer's filters and their gradient no longer stay in the second-level cache.
INLINE int is_wide(Sizes sizes) { return sizes.in_blocks * sizes.out_blocks * LANES * LANES > 32 * 32; }

// products[tile][output] = sum over inputs of points[tile][input] * filters[input][output],
// for `columns` blocks of outputs from `first`.
INLINE void apply_columns(Points *points, int point, Sizes sizes, const vec *filters, int first,
                          int columns) {
    int rows = SUMS / columns, depth = sizes.in_blocks * LANES;
    for (int tile = 0; tile < sizes.tiles; tile += rows) {
        vec sums[SUMS] = {0};
        for (int block = 0; block < sizes.in_blocks; block++) {
            Scalars inputs = {(float *)&points[block][point + 1][tile], LANES, 1};
            Vectors weights = {filters + first * depth + block * LANES, depth, 1};
            // Each of the first passes over these columns prefetches one of the next columns of filters.
            if (is_wide(sizes) && tile / rows < columns)
                prefetch(weights.start + (columns + tile / rows) * depth, LANES);
            multiply_add(sums, rows, columns, LANES, inputs, weights);
        }
        UNROLL for (int i = 0; i < SUMS; i++)
            points[first + i % columns][point][tile + i / columns] = sums[i];
    }
}

INLINE void apply_filters(Points *points, int point, Sizes sizes, const vec *filters) {
    int block = 0;
    for (; block + 2 <= sizes.out_blocks; block += 2) apply_columns(points, point, sizes, filters, block, 2);
    if (block < sizes.out_blocks) apply_columns(points, point, sizes, filters, block, 1);
}

// gradient[input][output] += sum over tiles of input_points[tile][input] * points[tile][output]
INLINE void correlate_columns(const Workbench *bench, int point, Sizes sizes, vec *gradient, int first,
                              int columns) {
    int rows = smaller(SUMS / columns, LANES), depth = sizes.in_blocks * LANES;
    Vectors outputs = {bench->points[first][point + 1], sizeof(Points) / sizeof(vec), 1};
    for (int input = 0; input < depth; input += rows) {
        Scalars inputs = {(float *)bench->input_points[input / LANES][point + 1] + input % LANES, 1, LANES};
        vec sums[SUMS] = {0}, *to = gradient + first * depth + input;
        if (is_wide(sizes))
            UNROLL for (int column = 0; column < columns; column++) prefetch(to + column * depth, rows);
        multiply_add(sums, rows, columns, sizes.tiles, inputs, outputs);
        UNROLL for (int i = 0; i < rows * columns; i++) to[i % columns * depth + i / columns] += sums[i];
    }
}

INLINE void correlate(const Workbench *bench, int point, Sizes sizes, vec *gradient) {
    int block = 0;
    for (; block + 2 <= sizes.out_blocks; block += 2)
        correlate_columns(bench, point, sizes, gradient, block, 2);
    if (block < sizes.out_blocks) correlate_columns(bench, point, sizes, gradient, block, 1);
}

INLINE void products_of(Sizes sizes, const Workbench *bench, const Conv *conv, int backward,
                        Upcoming upcoming) {
    Sizes flipped = {sizes.tiles, sizes.out_blocks, sizes.in_blocks};
    for (int point = 0; point < POINTS; point++) {
        ptrdiff_t offset = (ptrdiff_t)point * sizes.out_blocks * sizes.in_blocks * LANES;
        prefetch_share(upcoming, point);
        if (backward) {
            correlate(bench, point, sizes, bench->sums + conv->filters + offset);
            apply_filters(bench->points, point, flipped, bench->packed + conv->flipped + offset);
        } else {
            apply_filters(bench->points, point, sizes, bench->packed + conv->filters + offset);
        }
    }
}

INLINE void products(const Workbench *bench, const Conv *conv, int tiles, int backward, Upcoming upcoming) {
    // The narrowest layers have the shortest loops, and gain from sizes that the compiler knows.
    int blocks = tiles == BATCH && conv->in_blocks == conv->out_blocks ? conv->in_blocks : 0;
    if (blocks == 1) products_of((Sizes){BATCH, 1, 1}, bench, conv, backward, upcoming);
    else if (blocks == 2) products_of((Sizes){BATCH, 2, 2}, bench, conv, backward, upcoming);
    else products_of((Sizes){tiles, conv->in_blocks, conv->out_blocks}, bench, conv, backward, upcoming);
}

NOINLINE void forward_products(const Workbench *bench, const Conv *conv, int tiles, Upcoming upcoming) {
    products(bench, conv, tiles, 0, upcoming);
}

NOINLINE void backward_products(const Workbench *bench, const Conv *conv, int tiles, Upcoming upcoming) {
    products(bench, conv, tiles, 1, upcoming);
}
