// Transforms a batch of tiles between feature maps and Winograd's points.
#pragma once

#include "maps.h"
#include "winograd.h"

#define BATCH 16         // Tiles that are transformed and multiplied together.
#define SLOT (BATCH + 1) // Odd, so that one tile's points fall in different cache sets.

// One channel block of a batch, as [slot][tile]. Point p enters in slot p + 1, and its product replaces
// slot p, which has just been read and is therefore in the nearest cache.
typedef vec Points[POINTS + 1][SLOT];

typedef struct {
    int frame, y, x;
} Tile;

typedef struct {
    int count;
    Tile tiles[BATCH];
    Tile next;
} Batch;

// Advances a batch, which must start zeroed, to the next tiles. Returns 0 when no tiles are left.
static int next_batch(Batch *batch, const Grid *grid, int frames) {
    Tile tile = batch->next;
    int count = 0;
    while (count < BATCH && tile.frame < frames) {
        batch->tiles[count++] = tile;
        if ((tile.x += TILE) < grid->width) continue;
        tile.x = 0;
        if ((tile.y += TILE) >= grid->height) tile = (Tile){tile.frame + 1, 0, 0};
    }
    batch->next = tile;
    return batch->count = count;
}

INLINE vec *corner(const Map *map, int block, Tile tile) {
    return pixel(map, tile.frame, block, tile.y, tile.x);
}

// The pixels to prefetch, because they are needed right after the current matrix products.
typedef struct {
    const Map *map;
    const Batch *batch;
} Upcoming;

// Prefetches half a tile per point, so that the loads overlap with computing the products.
INLINE void prefetch_share(Upcoming upcoming, int point) {
    const Map *map = upcoming.map;
    if (!map->start || point / 2 >= upcoming.batch->count) return;
    for (int block = 0; block < map->grid.blocks; block++) {
        const vec *rows =
            corner(map, block, upcoming.batch->tiles[point / 2]) + point % 2 * 2 * map->grid.stride;
        prefetch(rows, TILE);
        prefetch(rows + map->grid.stride, TILE);
    }
}

// Transforms the 6 x 6 input pixels of each tile to points. Unless `totals` is NULL, each channel block's sum
// over the tiles is added to it.
INLINE void read_inputs(const Map *map, int rectify, const Batch *batch, Points *points, vec *totals) {
    ptrdiff_t stride = map->grid.stride;
    for (int block = 0; block < map->grid.blocks; block++) {
        vec total = {0};
        for (int t = 0; t < batch->count; t++) {
            const vec *from = corner(map, block, batch->tiles[t]) - stride - 1;
            vec row[SPAN], half[SPAN][SPAN];
            UNROLL for (int y = 0; y < SPAN; y++) {
                UNROLL for (int x = 0; x < SPAN; x++)
                    row[x] = rectify ? relu(from[y * stride + x]) : from[y * stride + x];
                if (y >= 1 && y <= TILE) total += (row[1] + row[2]) + (row[3] + row[4]);
                inputs_to_points(row, &half[0][y], SPAN);
            }
            UNROLL for (int x = 0; x < SPAN; x++)
                inputs_to_points(half[x], &points[block][1 + x * SPAN][t], SLOT);
        }
        if (totals) totals[block] += total;
        // Zero the unused tiles of a short batch. They are multiplied too, and stale values could decay into
        // slow subnormal numbers.
        for (int t = batch->count; t < BATCH; t++)
            for (int point = 0; point < POINTS; point++) points[block][1 + point][t] = splat(0);
    }
}

// Transforms the 4 x 4 pixels of each tile to points.
INLINE void read_outputs(const Map *map, int rectify, const Batch *batch, Points *points) {
    ptrdiff_t stride = map->grid.stride;
    for (int block = 0; block < map->grid.blocks; block++)
        for (int t = 0; t < batch->count; t++) {
            const vec *from = corner(map, block, batch->tiles[t]);
            vec row[TILE], half[SPAN][TILE];
            UNROLL for (int y = 0; y < TILE; y++) {
                UNROLL for (int x = 0; x < TILE; x++)
                    row[x] = rectify ? relu(from[y * stride + x]) : from[y * stride + x];
                outputs_to_points(row, &half[0][y], TILE);
            }
            UNROLL for (int x = 0; x < SPAN; x++)
                outputs_to_points(half[x], &points[block][1 + x * SPAN][t], SLOT);
        }
}

// map = (products + bias, where gate > 0) + skip. Each of bias, gate and skip may be NULL.
INLINE void write_outputs(const Map *map, const Batch *batch, Points *points, const vec *bias,
                          const Map *gate, const Map *skip) {
    ptrdiff_t stride = map->grid.stride;
    for (int block = 0; block < map->grid.blocks; block++)
        for (int t = 0; t < batch->count; t++) {
            Tile tile = batch->tiles[t];
            vec *to = corner(map, block, tile), offset = bias ? bias[block] : splat(0);
            const vec *gates = gate ? corner(gate, block, tile) : NULL;
            const vec *skips = skip ? corner(skip, block, tile) : NULL;
            vec column[SPAN], half[TILE][SPAN], row[TILE];
            UNROLL for (int x = 0; x < SPAN; x++) {
                UNROLL for (int y = 0; y < SPAN; y++) column[y] = points[block][x * SPAN + y][t];
                points_to_outputs(column, &half[0][x], SPAN);
            }
            UNROLL for (int y = 0; y < TILE; y++) {
                points_to_outputs(half[y], row, 1);
                UNROLL for (int x = 0; x < TILE; x++) {
                    vec value = bias ? row[x] + offset : row[x];
                    if (gate) value = blend(gates[y * stride + x] <= 0, splat(0), value);
                    to[y * stride + x] = skip ? value + skips[y * stride + x] : value;
                }
            }
        }
}
