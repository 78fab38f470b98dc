// The layout of the four kinds of buffer that Python provides. All sizes count vectors.
//   packed:  one encoder's transformed weights.
//   tape:    one record per frame, of all that the backward pass needs.
//   scratch: one per thread.
//   sums:    the weights' gradient at Winograd's points, once for each slice of the batch.
#pragma once

#include "conv.h"
#include "stem.h"

#define MAX_STACKS 8 // This must match encoder_calls.py.
// The most convolutions in a stack: its first one, and two in each residual block. Each has one output map.
#define CONVS 5
#define PLACES 3       // Maps of a stack's blocks that are in use at once.
#define CHUNK 64       // Frames that a thread takes through the whole network before it starts on more.
#define GROUP_TILES 64 // About how many tiles go through a layer before the next layer starts on them.

// This layout must match encoder_calls.py.
typedef struct {
    int32_t height, width, channels, stride, stacks, chans[MAX_STACKS], blocks[MAX_STACKS];
} Shape;

typedef struct {
    Conv convs[CONVS];
    int last; // The index of the stack's last convolution, and so of its last map.
    Grid grid, notes_grid, unpooled_grid;
    int group;             // Frames that go through a layer together: few enough to stay in cache.
    // The offsets of the saved maps and of the max-pool's winners in a frame's record.
    ptrdiff_t maps, notes;
    // Offsets in a scratch buffer: the first convolution's output, the pool's output, and the blocks' maps.
    ptrdiff_t unpooled, pooled, places;
} Stack;

typedef struct {
    Image image;
    int count, convs; // The number of stacks, and the total number of convolutions.
    Stack stacks[MAX_STACKS];
    ptrdiff_t packed_size, sums_size, record_size, scratch_size;
    ptrdiff_t points, input_points, pixels, rows; // Offsets in a scratch buffer.
} Plan;

static ptrdiff_t reserve(ptrdiff_t *size, ptrdiff_t more) {
    *size += more;
    return *size - more;
}

static Conv plan_conv(Plan *plan, int inputs, int outputs, int is_stem) {
    Conv conv = {inputs, outputs, ceil_div(inputs, LANES), ceil_div(outputs, LANES)};
    conv.size = is_stem ? stem_size(&conv) : (ptrdiff_t)POINTS * conv.out_blocks * conv.in_blocks * LANES;
    conv.filters = reserve(&plan->sums_size, conv.size + conv.out_blocks);
    return conv;
}

static void plan_stacks(Plan *plan, const Shape *shape) {
    int height = plan->image.rows, width = plan->image.columns, inputs = shape->channels;
    for (int s = 0; s < plan->count; s++) {
        Stack *stack = &plan->stacks[s];
        int channels = shape->chans[s];
        stack->last = 2 * shape->blocks[s];
        plan->convs += stack->last + 1;
        for (int i = 0; i <= stack->last; i++)
            stack->convs[i] = plan_conv(plan, i ? channels : inputs, channels, s + i == 0);
        stack->unpooled_grid = make_grid(height, width, channels);
        height = ceil_div(height, 2), width = ceil_div(width, 2), inputs = channels;
        stack->grid = make_grid(height, width, channels);
        stack->notes_grid = notes_grid(stack->grid);
        stack->maps = reserve(&plan->record_size, (stack->last + 1) * grid_size(stack->grid));
        stack->notes = reserve(&plan->record_size, grid_size(stack->notes_grid));
        stack->group = smaller(CHUNK, ceil_div(GROUP_TILES, count_tiles(stack->grid)));
    }
}

// Returns the i-th convolution of the whole encoder, in the order of the weights.
static Conv *conv_number(Plan *plan, int i) {
    Stack *stack = plan->stacks;
    while (i > stack->last) i -= stack++->last + 1;
    return &stack->convs[i];
}

static void plan_packed(Plan *plan) {
    plan->packed_size = plan->sums_size;
    for (int i = 0; i < plan->convs; i++) {
        Conv *conv = conv_number(plan, i);
        conv->flipped = reserve(&plan->packed_size, i ? conv->size : 0);
        conv->source = reserve(&plan->packed_size, count_weights(conv) / LANES + 1);
    }
}

static void plan_scratch(Plan *plan) {
    ptrdiff_t blocks = 0, *size = &plan->scratch_size;
    for (int s = 0; s < plan->count; s++) {
        Stack *stack = &plan->stacks[s];
        ptrdiff_t map = grid_size(stack->grid);
        // The first stack stores no unpooled map, and needs its pooled map for only one group of frames at a
        // time.
        stack->unpooled = reserve(size, s ? stack[-1].group * grid_size(stack->unpooled_grid) : 0);
        stack->pooled = reserve(size, (s ? CHUNK : stack->group) * map);
        stack->places = reserve(size, PLACES * stack->group * map);
        blocks = larger(blocks, stack->grid.blocks);
    }
    plan->points = reserve(size, blocks * sizeof(Points) / sizeof(vec));
    plan->input_points = reserve(size, blocks * sizeof(Points) / sizeof(vec));
    plan->pixels = reserve(size, image_size(&plan->image));
    plan->rows = reserve(size, 3 * padded_width(&plan->image));
}

static Plan make_plan(const Shape *shape) {
    Plan plan = {make_image(shape->height, shape->width, shape->channels, shape->stride), shape->stacks};
    plan_stacks(&plan, shape);
    plan_packed(&plan);
    plan_scratch(&plan);
    return plan;
}
