// Dense layers on a block of steps. Activations are [feature][step], so vectors run along the steps and
// torch's weights are used without repacking. A step's result does not depend on its block, its position in
// the block, or the tile sizes, because every sum takes its terms in one order.
#pragma once

#include "../encoder/counts.h"
#include "../encoder/matmul.h"
#include "activations.h"

#define BLOCK 128             // Steps that go through the network together.
#define STRIDE (BLOCK + 16)   // Floats from one feature to the next. A power of two would thrash the cache.
#define ROW(map, feature) ((map) + (ptrdiff_t)(feature) * STRIDE)
#define TILE (LANES == 16 ? 16 : 12) // Sums held in registers.
#define SPAN 48               // Inputs that stay in the first-level cache, while their weights get gradients.

typedef struct {
    int64_t inputs, outputs;
    const float *weight, *bias;
    float *d_weight, *d_bias;
} Layer;

// Rounds a block's step count up to whole vectors. The padding steps have zero inputs and gradients.
INLINE int padded(int count) { return ceil_div(count, LANES) * LANES; }

// The product out = a b. If `adds` is set, it is added to `out`. Otherwise each row's `bias` is added, unless
// that is NULL.
typedef struct {
    int depth, adds;
    Scalars a;
    const float *b, *bias;
    float *out;
} Product;

INLINE void multiply_tile(int rows, int columns, int first, Product p) {
    vec sums[TILE];
    float *out = ROW(p.out, first);
    if (p.adds) UNROLL for (int s = 0; s < rows * columns; s++) sums[s] = load(ROW(out, s / columns) + s % columns * LANES);
    else if (p.bias) UNROLL for (int s = 0; s < rows * columns; s++) sums[s] = splat(p.bias[first + s / columns]);
    else UNROLL for (int s = 0; s < rows * columns; s++) sums[s] = splat(0);
    p.a.start += first * p.a.row;
    multiply_add(sums, rows, columns, p.depth, p.a, (Vectors){(const vec *)p.b, 1, STRIDE / LANES});
    UNROLL for (int s = 0; s < rows * columns; s++) store(ROW(out, s / columns) + s % columns * LANES, sums[s]);
}

INLINE void multiply_strip(int tile, int columns, int rows, int step, Product p) {
    int row = 0;
    p.b += step, p.out += step;
    for (; row + tile <= rows; row += tile) multiply_tile(tile, columns, row, p);
    for (; row + 4 <= rows; row += 4) multiply_tile(4, columns, row, p);
    for (; row + 2 <= rows; row += 2) multiply_tile(2, columns, row, p);
    if (row < rows) multiply_tile(1, columns, row, p);
}

NOINLINE void multiply(int rows, int steps, Product p) {
    int step = 0;
    for (; step + 2 * LANES <= steps; step += 2 * LANES) multiply_strip(TILE / 2, 2, rows, step, p);
    if (step < steps) multiply_strip(8, 1, rows, step, p);
}

static void layer_forward(const Layer *layer, int steps, const float *x, float *y) {
    multiply(layer->outputs, steps, (Product){layer->inputs, 0, {layer->weight, layer->inputs, 1}, x, layer->bias, y});
}

// Calls a function with a constant for its first argument, so that its loop has no branch.
#define WITH_CONSTANT(function, activation, ...)                                                                       \
    (activation == TANH   ? function(TANH, __VA_ARGS__)                                                                \
     : activation == RELU ? function(RELU, __VA_ARGS__)                                                                \
     : activation == ELU  ? function(ELU, __VA_ARGS__)                                                                 \
                          : function(SILU, __VA_ARGS__))

INLINE void activate_map(Activation activation, int features, int steps, float *y, float *notes) {
    for (int feature = 0; feature < features; feature++)
        for (int step = 0; step < steps; step += LANES) {
            Activated result = activate(activation, load(ROW(y, feature) + step));
            store(ROW(y, feature) + step, result.output);
            if (activation == SILU) store(ROW(notes, feature) + step, result.note);
        }
}

INLINE void through_map(Activation activation, int features, int steps, const float *notes, float *d_y) {
    for (int feature = 0; feature < features; feature++)
        for (int step = 0; step < steps; step += LANES)
            store(ROW(d_y, feature) + step, through(activation, load(ROW(notes, feature) + step), load(ROW(d_y, feature) + step)));
}

// Applies the activation to y in place. `notes` must equal `y`, except for SiLU.
NOINLINE void activation_forward(Activation activation, int features, int steps, float *y, float *notes) {
    WITH_CONSTANT(activate_map, activation, features, steps, y, notes);
}

// Converts the gradient of an activation's output to the gradient of its input, in place.
NOINLINE void activation_backward(Activation activation, int features, int steps, const float *notes, float *d_y) {
    WITH_CONSTANT(through_map, activation, features, steps, notes, d_y);
}

// Accumulates the gradient of the weights from 4 inputs to some outputs. It may read rows of x past the last
// input, and ignores those results.
INLINE void add_weight_tile(int outputs, const Layer *layer, int output, int input, int steps, const float *x,
                            const float *d_y) {
    vec sums[TILE] = {0};
    x = ROW(x, input), d_y = ROW(d_y, output);
    // Prefetch the next outputs' gradients, which are too far away for the hardware prefetcher.
    UNROLL for (int o = 0; o < outputs; o++) __builtin_prefetch(layer->d_weight + (output + outputs + o) * layer->inputs + input, 1);
    _Pragma("GCC unroll 1") for (int step = 0; step < steps; step += LANES) {
        UNROLL for (int i = 0; i < 4; i++) {
            vec in = load(ROW(x, i) + step);
            UNROLL for (int o = 0; o < outputs; o++) sums[4 * o + i] += load(ROW(d_y, o) + step) * in;
        }
    }
    UNROLL for (int o = 0; o < outputs; o++) {
        float *to = layer->d_weight + (output + o) * layer->inputs + input;
        quad totals = sum_four(sums + 4 * o);
        if (__builtin_expect(input + 4 <= layer->inputs, 1)) *(quad *)to += totals;
        else for (int i = 0; i < layer->inputs - input; i++) to[i] += totals[i];
    }
}

NOINLINE void add_weight_gradients(const Layer *layer, int steps, const float *x, const float *d_y) {
    Layer own = *layer;
    for (int first = 0; first < own.inputs; first += SPAN) {
        int output = 0, end = smaller(own.inputs, first + SPAN);
        for (; output + TILE / 4 <= own.outputs; output += TILE / 4)
            for (int input = first; input < end; input += 4) add_weight_tile(TILE / 4, &own, output, input, steps, x, d_y);
        for (; output + 2 <= own.outputs; output += 2)
            for (int input = first; input < end; input += 4) add_weight_tile(2, &own, output, input, steps, x, d_y);
        for (int input = first; input < end && output < own.outputs; input += 4)
            add_weight_tile(1, &own, output, input, steps, x, d_y);
    }
}

NOINLINE void add_bias_gradients(const Layer *layer, int steps, const float *d_y) {
    for (int output = 0; output < layer->outputs; output++) {
        vec sum = {0};
        for (int step = 0; step < steps; step += LANES) sum += load(ROW(d_y, output) + step);
        float total = 0;
        UNROLL for (int lane = 0; lane < LANES; lane++) total += sum[lane];
        layer->d_bias[output] += total;
    }
}

// Returns how many floats `by_input` needs for a transposed copy. Only a large matrix is copied, because
// reading its columns would miss the cache.
INLINE int64_t copy_size(const Layer *layer) {
    return layer->inputs * layer->outputs > 4096 ? layer->inputs * layer->outputs : 0;
}

// Returns the transposed weights, with one row per input.
NOINLINE Scalars by_input(const Layer *layer, float *copy) {
    if (!copy_size(layer)) return (Scalars){layer->weight, 1, layer->inputs};
    for (int64_t first = 0; first < layer->outputs; first += 8)
        for (int64_t input = 0; input < layer->inputs; input++)
            for (int64_t output = first; output < smaller(first + 8, layer->outputs); output++)
                copy[input * layer->outputs + output] = layer->weight[output * layer->inputs + input];
    return (Scalars){copy, layer->outputs, 1};
}

// Accumulates the layer's weight and bias gradients. Unless d_x is NULL, it also writes the input's gradient
// there, or adds it if `adds` is set. `weights` is the result of `by_input`.
static void layer_backward(const Layer *layer, Scalars weights, int steps, const float *x, const float *d_y, float *d_x,
                           int adds) {
    add_weight_gradients(layer, steps, x, d_y);
    add_bias_gradients(layer, steps, d_y);
    if (d_x) multiply(layer->inputs, steps, (Product){layer->outputs, adds, weights, d_y, NULL, d_x});
}
