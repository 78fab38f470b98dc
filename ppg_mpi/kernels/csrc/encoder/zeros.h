// Biases start at zero, so the black parts of a frame should give outputs of exactly zero, where ReLU passes
// no gradient. Winograd's method leaks rounding errors into them from the rest of the tile, which would
// activate half of those ReLUs. So while a layer's bias is zero, outputs whose inputs are all zero are
// corrected afterwards.
#pragma once

#include "maps.h"

static int all_zero(const vec *values, int count) {
    for (int i = 0; i < count * LANES; i++)
        if (values[i / LANES][i % LANES] != 0) return 0;
    return 1;
}

INLINE int is_blank(const Map *map, int rectify, int frame, int y, int x) {
    ivec seen = {0};
    for (int block = 0; block < map->grid.blocks; block++) {
        vec value = *pixel(map, frame, block, y, x);
        seen |= (rectify ? relu(value) : value) != 0;
    }
    return memcmp(&seen, &(ivec){0}, sizeof seen) == 0;
}

static void restore_if_blank(const Map *in, int rectify, const Map *skip, const Map *out, int frame, int y,
                             int x) {
    for (int tap = 0; tap < 9; tap++)
        if (!is_blank(in, rectify, frame, y + tap / 3 - 1, x + tap % 3 - 1)) return;
    for (int block = 0; block < out->grid.blocks; block++) {
        vec *value = pixel(out, frame, block, y, x);
        vec exact = skip ? *pixel(skip, frame, block, y, x) : splat(0);
        // Keep a NaN, so that NaN weights still show in the output.
        *value = blend(*value == *value, exact, *value);
    }
}

static void restore_zeros(const Map *in, int rectify, const Map *skip, const Map *out, int frames) {
    int height = in->grid.height, width = in->grid.width;
    // Every window that is centred in a 3 x 3 cell contains the cell's middle pixel, so checking that pixel
    // rules out most cells.
    for (int frame = 0; frame < frames; frame++)
        for (int top = 0; top < height; top += 3)
            for (int left = 0; left < width; left += 3) {
                if (!is_blank(in, rectify, frame, smaller(top + 1, height - 1), smaller(left + 1, width - 1)))
                    continue;
                for (int y = top; y < smaller(top + 3, height); y++)
                    for (int x = left; x < smaller(left + 3, width); x++)
                        restore_if_blank(in, rectify, skip, out, frame, y, x);
            }
}
