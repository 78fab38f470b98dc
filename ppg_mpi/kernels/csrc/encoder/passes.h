// One thread's forward and backward pass through the network, for a chunk of frames. A pass works on one
// resolution at a time: a stack's residual blocks, and then the next stack's first convolution (its "entry")
// and max-pool.
#pragma once

#include "plan.h"

typedef struct {
    const Plan *plan;
    Workbench bench;
    vec *scratch;
    // The next three pointers start at the chunk's first frame.
    const uint8_t *frames;
    float *features; // The last map in torch's order (channel, row, column), or its gradient.
    vec *tape;       // NULL if no backward pass will follow.
} Chunk;

// Frames [first, first + count) of a chunk, at stack s.
typedef struct {
    int s, first, count;
} Group;

static Map scratch_map(const Chunk *chunk, int frame, ptrdiff_t offset, Grid grid) {
    return (Map){chunk->scratch + offset + frame * grid_size(grid), grid_size(grid), grid};
}

static Map tape_map(const Chunk *chunk, int frame, ptrdiff_t offset, Grid grid) {
    ptrdiff_t size = chunk->plan->record_size;
    return (Map){chunk->tape ? chunk->tape + frame * size + offset : NULL, size, grid};
}

// A stack's maps are numbered in order: 0 is the pool's output, 1 and 3 are inside the residual blocks, and 2
// and 4 are the blocks' outputs. Maps that need not be saved reuse a few scratch buffers, which stay in the
// cache. Only map 0 outlives its group of frames.
static Map passing_map(const Chunk *chunk, int s, int first, int index) {
    static const int place_of[CONVS] = {[1] = 0, [2] = 1, [3] = 0, [4] = 2};
    const Stack *stack = &chunk->plan->stacks[s];
    if (index == 0) return scratch_map(chunk, s > 0 ? first : 0, stack->pooled, stack->grid);
    return scratch_map(chunk, place_of[index] * stack->group, stack->places, stack->grid);
}

static Map activation(const Chunk *chunk, int s, int first, int index) {
    const Stack *stack = &chunk->plan->stacks[s];
    if (!chunk->tape) return passing_map(chunk, s, first, index);
    return tape_map(chunk, first, stack->maps + index * grid_size(stack->grid), stack->grid);
}

// The map that the backward pass reads after map `index`, if it is in the same stack.
static Map read_after(const Chunk *chunk, Group group, int index) {
    if (index > 0) return activation(chunk, group.s, group.first, index - 1);
    if (group.first == 0) return (Map){0};
    const Stack *stack = &chunk->plan->stacks[group.s];
    return activation(chunk, group.s, group.first - stack->group, stack->last);
}

static Map pool_notes(const Chunk *chunk, int s, int first) {
    return tape_map(chunk, first, chunk->plan->stacks[s].notes, chunk->plan->stacks[s].notes_grid);
}

static Map unpooled_map(const Chunk *chunk, int s) {
    return scratch_map(chunk, 0, chunk->plan->stacks[s].unpooled, chunk->plan->stacks[s].unpooled_grid);
}

static const float *load_frame(const Chunk *chunk, int frame) {
    const Image *image = &chunk->plan->image;
    float *pixels = (float *)(chunk->scratch + chunk->plan->pixels);
    load_image(image, chunk->frames + frame * frame_bytes(image), pixels);
    return pixels;
}

static ptrdiff_t count_features(const Plan *plan) {
    const Stack *last = &plan->stacks[plan->count - 1];
    return (ptrdiff_t)last->convs[0].outputs * last->grid.height * last->grid.width;
}

INLINE void copy_features(const Chunk *chunk, Group group, const Map *map, int into_map) {
    float *feature = chunk->features + group.first * count_features(chunk->plan);
    for (int frame = 0; frame < group.count; frame++)
        for (int channel = 0; channel < chunk->plan->stacks[group.s].convs[0].outputs; channel++)
            for (int y = 0; y < map->grid.height; y++) {
                float *row = (float *)pixel(map, frame, channel / LANES, y, 0) + channel % LANES;
                for (int x = 0; x < map->grid.width; x++, feature++)
                    if (into_map) row[x * LANES] = *feature;
                    else *feature = row[x * LANES];
            }
}

NOINLINE void block_forward(const Chunk *chunk, Group group, int index) {
    const Conv *convs = &chunk->plan->stacks[group.s].convs[index + 1];
    Map in = activation(chunk, group.s, group.first, index);
    Map hidden = activation(chunk, group.s, group.first, index + 1);
    Map out = activation(chunk, group.s, group.first, index + 2);
    conv_forward(&chunk->bench, &convs[0], group.count, &in, 1, NULL, &hidden);
    conv_forward(&chunk->bench, &convs[1], group.count, &hidden, 1, &in, &out);
}

NOINLINE void block_backward(const Chunk *chunk, Group group, int index) {
    const Conv *convs = &chunk->plan->stacks[group.s].convs[index + 1];
    Map in = activation(chunk, group.s, group.first, index);
    Map hidden = activation(chunk, group.s, group.first, index + 1);
    Map d_in = passing_map(chunk, group.s, group.first, index);
    Map d_hidden = passing_map(chunk, group.s, group.first, index + 1);
    Map d_out = passing_map(chunk, group.s, group.first, index + 2);
    Map next = read_after(chunk, group, index);
    conv_backward(&chunk->bench, &convs[1], group.count, &hidden, 1, &d_out, NULL, &d_hidden, &in);
    conv_backward(&chunk->bench, &convs[0], group.count, &in, 1, &d_hidden, &d_out, &d_in, &next);
}

// Computes the next stack's first map from this stack's last one, by a convolution and a max-pool.
NOINLINE void entry_forward(const Chunk *chunk, Group group, const Map *in) {
    int s = group.s + 1;
    Map unpooled = unpooled_map(chunk, s), notes = pool_notes(chunk, s, group.first);
    Map out = activation(chunk, s, group.first, 0);
    conv_forward(&chunk->bench, chunk->plan->stacks[s].convs, group.count, in, 0, NULL, &unpooled);
    pool_forward(group.count, &unpooled, &out, &notes);
}

NOINLINE void entry_backward(const Chunk *chunk, Group group, const Map *d_in) {
    int s = group.s + 1, last = chunk->plan->stacks[group.s].last;
    Map d_unpooled = unpooled_map(chunk, s), notes = pool_notes(chunk, s, group.first);
    Map in = activation(chunk, group.s, group.first, last), d_out = passing_map(chunk, s, group.first, 0);
    Map next = read_after(chunk, group, last);
    pool_backward(group.count, &d_out, &notes, &d_unpooled);
    conv_backward(&chunk->bench, chunk->plan->stacks[s].convs, group.count, &in, 0, &d_unpooled, NULL, d_in,
                  &next);
}

static void group_forward(const Chunk *chunk, Group group) {
    const Plan *plan = chunk->plan;
    Map first = activation(chunk, group.s, group.first, 0), notes = pool_notes(chunk, group.s, group.first);
    Map last = activation(chunk, group.s, group.first, plan->stacks[group.s].last);
    if (group.s == 0)
        for (int frame = 0; frame < group.count; frame++)
            stem_forward(plan->stacks[0].convs, chunk->bench.packed, &plan->image,
                         load_frame(chunk, group.first + frame), chunk->scratch + plan->rows, frame, &first,
                         &notes);
    for (int index = 0; index < plan->stacks[group.s].last; index += 2) block_forward(chunk, group, index);
    if (group.s + 1 < plan->count) entry_forward(chunk, group, &last);
    else copy_features(chunk, group, &last, 0);
}

static void group_backward(const Chunk *chunk, Group group) {
    const Plan *plan = chunk->plan;
    Map d_first = passing_map(chunk, group.s, group.first, 0),
        notes = pool_notes(chunk, group.s, group.first);
    Map d_last = passing_map(chunk, group.s, group.first, plan->stacks[group.s].last);
    if (group.s + 1 < plan->count) entry_backward(chunk, group, &d_last);
    else {
        // Clear the padding channels of the last vector, which could hold a NaN from an earlier call.
        for (int frame = 0; frame < group.count; frame++)
            memset(pixel(&d_last, frame, d_last.grid.blocks - 1, -1, -1), 0, d_last.grid.plane * sizeof(vec));
        copy_features(chunk, group, &d_last, 1);
    }
    for (int index = plan->stacks[group.s].last - 2; index >= 0; index -= 2)
        block_backward(chunk, group, index);
    if (group.s == 0)
        for (int frame = 0; frame < group.count; frame++)
            stem_backward(plan->stacks[0].convs, chunk->bench.sums, &plan->image,
                          load_frame(chunk, group.first + frame), (ivec *)(chunk->scratch + plan->rows),
                          frame, &d_first, &notes);
}

static void chunk_forward(const Chunk *chunk, int frames) {
    for (int s = 0; s < chunk->plan->count; s++)
        for (int first = 0, size = chunk->plan->stacks[s].group; first < frames; first += size)
            group_forward(chunk, (Group){s, first, smaller(size, frames - first)});
}

static void chunk_backward(const Chunk *chunk, int frames) {
    for (int s = chunk->plan->count - 1; s >= 0; s--)
        for (int size = chunk->plan->stacks[s].group, first = (frames - 1) / size * size; first >= 0;
             first -= size)
            group_backward(chunk, (Group){s, first, smaller(size, frames - first)});
}
