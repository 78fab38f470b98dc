// Feature maps. A vector holds LANES channels of one pixel, and a plane holds that vector for every pixel.
// Each plane is padded with zeros to whole tiles plus one pixel, so convolutions need no border cases.
// Buffers start as zeros, and every function must leave that padding at zero.
#pragma once

#include "../simd.h"
#include "counts.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define TILE 4 // Winograd's output tiles are TILE x TILE pixels.

typedef struct {
    int height, width;
    int blocks;              // Planes per frame.
    ptrdiff_t stride, plane; // Vectors from one row, and from one plane, to the next.
} Grid;

typedef struct {
    vec *start;      // NULL for a map that is absent.
    ptrdiff_t frame; // Vectors from one frame to the next.
    Grid grid;
} Map;

static Grid make_grid(int height, int width, int channels) {
    // One column of zeros serves as a row's right border and the next row's left.
    ptrdiff_t stride = ceil_div(width, TILE) * TILE + 1, rows = ceil_div(height, TILE) * TILE + 2;
    return (Grid){height, width, ceil_div(channels, LANES), stride, rows * stride + 1};
}

INLINE ptrdiff_t grid_size(Grid grid) { return grid.blocks * grid.plane; }
INLINE int count_tiles(Grid grid) { return ceil_div(grid.height, TILE) * ceil_div(grid.width, TILE); }

INLINE vec *pixel(const Map *map, int frame, int block, int y, int x) {
    return map->start + frame * map->frame + block * map->grid.plane + (y + 1) * map->grid.stride + x + 1;
}

// Restores the zero padding, which is overwritten by tiles that extend past the map's edge.
static void clear_overhang(const Map *map, int frames) {
    Grid grid = map->grid;
    if (grid.height % TILE == 0 && grid.width % TILE == 0) return;
    for (int frame = 0; frame < frames; frame++)
        for (int block = 0; block < grid.blocks; block++)
            for (int y = 0; y < ceil_div(grid.height, TILE) * TILE; y++)
                for (int x = y < grid.height ? grid.width : 0; x < grid.stride - 1; x++)
                    *pixel(map, frame, block, y, x) = splat(0);
}

INLINE void prefetch(const vec *from, int count) {
    const int per_cache_line = 64 / sizeof(vec);
    UNROLL for (int i = 0; i < count; i += per_cache_line) __builtin_prefetch(from + i);
}

// Returns b if either argument is NaN. The intrinsics are needed, because GCC does not derive the x86
// instruction from the generic form.
INLINE vec maximum(vec a, vec b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return blend(a > b, a, b);
#endif
}

INLINE vec relu(vec x) { return maximum(splat(0), x); }
INLINE vec only_where(ivec mask, vec x) { return blend(mask, x, splat(0)); }
