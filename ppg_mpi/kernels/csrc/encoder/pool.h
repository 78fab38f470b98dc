// The 3 x 3 max-pool with stride 2. As in torch, the first of equal values wins.
#pragma once

#include "maps.h"

// The backward pass needs the position of each window's maximum. That "note" is 4 * row + column within the
// window, and eight notes are packed into an integer. They form a map an eighth as wide as the pooled one.
#define NOTES 8

INLINE int note_for(int row, int column) { return 4 * row + column; }
INLINE ivec read_note(const vec *notes, unsigned x) { return (ivec)notes[x / NOTES] >> 4 * (x % NOTES) & 15; }

static Grid notes_grid(Grid pooled) {
    // Leave room for one extra note per row, because unpool_row reads one window past the last.
    return make_grid(pooled.height, pooled.width / NOTES + 1, pooled.blocks * LANES);
}

// Pools the rows around row 2 y, which are `width` wide, into `out`. `notes` may be NULL.
// A window that crosses the border repeats its middle row or column, which changes no maximum.
INLINE void pool_row(const vec *above, const vec *middle, const vec *below, int width, vec *out, vec *notes) {
    const vec *rows[3] = {above ? above : middle, middle, below ? below : middle};
    int row_numbers[3] = {above ? 0 : 1, 1, below ? 2 : 1};
    ivec packed = {0};
    for (unsigned x = 0; 2 * x < (unsigned)width; x++) {
        int columns[3] = {x > 0 ? 0 : 1, 1, 2 * x + 1 < (unsigned)width ? 2 : 1};
        vec values[3][3], row_best[3];
        UNROLL for (int r = 0; r < 3; r++) {
            UNROLL for (int c = 0; c < 3; c++) values[r][c] = rows[r][2 * x + columns[c] - 1];
            row_best[r] = maximum(maximum(values[r][0], values[r][1]), values[r][2]);
        }
        vec best = out[x] = maximum(maximum(row_best[0], row_best[1]), row_best[2]);
        if (!notes) continue;
        vec note = (vec)((ivec){0} + note_for(row_numbers[2], columns[2]));
        UNROLL for (int i = 7; i >= 0; i--) {
            ivec candidate = (ivec){0} + note_for(row_numbers[i / 3], columns[i % 3]);
            note = blend(values[i / 3][i % 3] == best, (vec)candidate, note);
        }
        packed = (x % NOTES ? packed : (ivec){0}) | (ivec)((uvec)note << 4 * (x % NOTES));
        notes[x / NOTES] = (vec)packed;
    }
}

INLINE vec *notes_row(const Map *notes, int frame, int block, int y) {
    return notes->start ? pixel(notes, frame, block, y, 0) : NULL;
}

NOINLINE void pool_forward(int frames, const Map *in, const Map *out, const Map *notes) {
    for (int frame = 0; frame < frames; frame++)
        for (int block = 0; block < in->grid.blocks; block++)
            for (int y = 0; y < out->grid.height; y++) {
                const vec *middle = pixel(in, frame, block, 2 * y, 0);
                const vec *above = y > 0 ? middle - in->grid.stride : NULL;
                const vec *below = 2 * y + 1 < in->grid.height ? middle + in->grid.stride : NULL;
                pool_row(above, middle, below, in->grid.width, pixel(out, frame, block, y, 0),
                         notes_row(notes, frame, block, y));
            }
}

// Writes rows 2 y and 2 y + 1 of the pool's input gradient. Each 2 x 2 cell gathers from its own window and
// from the windows to its right and below.
static void unpool_row(const Map *d_out, const Map *notes, const Map *d_in, int frame, int block, int y) {
    const vec *upper = pixel(d_out, frame, block, y, 0), *lower = upper + d_out->grid.stride;
    const vec *upper_notes = pixel(notes, frame, block, y, 0),
              *lower_notes = upper_notes + notes->grid.stride;
    vec *even = pixel(d_in, frame, block, 2 * y, 0), *odd = even + d_in->grid.stride;
    for (int x = 0, width = d_out->grid.width; x < width; x++) {
        ivec own = read_note(upper_notes, x), right = read_note(upper_notes, x + 1);
        ivec down = read_note(lower_notes, x), diagonal = read_note(lower_notes, x + 1);
        even[2 * x] = only_where(own == note_for(1, 1), upper[x]);
        even[2 * x + 1] =
            only_where(own == note_for(1, 2), upper[x]) + only_where(right == note_for(1, 0), upper[x + 1]);
        odd[2 * x] =
            only_where(own == note_for(2, 1), upper[x]) + only_where(down == note_for(0, 1), lower[x]);
        odd[2 * x + 1] = only_where(own == note_for(2, 2), upper[x]) +
                         only_where(right == note_for(2, 0), upper[x + 1]) +
                         only_where(down == note_for(0, 2), lower[x]) +
                         only_where(diagonal == note_for(0, 0), lower[x + 1]);
    }
}

NOINLINE void pool_backward(int frames, const Map *d_out, const Map *notes, const Map *d_in) {
    for (int frame = 0; frame < frames; frame++)
        for (int block = 0; block < d_out->grid.blocks; block++)
            for (int y = 0; y < d_out->grid.height; y++) unpool_row(d_out, notes, d_in, frame, block, y);
}
