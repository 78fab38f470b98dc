// Dense layers on a block of steps. Activations are [feature][step], so vectors run along the steps, and
// torch's weights are used as they lie. Each step's result is the same in any block and at any place in it.
#pragma once

#include "../encoder/counts.h"
#include "../encoder/matmul.h"
#include "../vector_math.h"

#define BLOCK 128             // Steps that go through the network together.
#define STRIDE (BLOCK + 16)   // Floats from one feature to the next. A power of two would thrash the cache.
#define ROW(map, feature) ((map) + (ptrdiff_t)(feature) * STRIDE)

typedef enum { LINEAR, TANH, RELU } Activation;

typedef struct {
    int64_t inputs, outputs;
    const float *weight, *bias;
    float *d_weight, *d_bias;
} Layer;

// The steps that are computed for a block of `count`. Those past the end have zero inputs and gradients.
INLINE int padded(int count) { return ceil_div(count, LANES) * LANES; }

INLINE vec activate(Activation activation, vec x) {
    if (activation != TANH) return activation == RELU ? at_least(splat(0), x) : x;
    ivec sign = (ivec)x & INT32_MIN;
    vec e = exp_floored(at_least(splat(EXP_FLOOR), -2 * (vec)((ivec)x ^ sign)));
    return (vec)((ivec)((1 - e) / (1 + e)) | sign);
}

INLINE void add_tile(int rows, int columns, int depth, Scalars a, const float *b, float *out) {
    vec sums[SUMS];
    UNROLL for (int s = 0; s < rows * columns; s++) sums[s] = load(ROW(out, s / columns) + s % columns * LANES);
    multiply_add(sums, rows, columns, depth, a, (Vectors){(const vec *)b, 1, STRIDE / LANES});
    UNROLL for (int s = 0; s < rows * columns; s++) store(ROW(out, s / columns) + s % columns * LANES, sums[s]);
}

INLINE void add_strip(int columns, int rows, int depth, Scalars a, const float *b, float *out) {
    int row = 0, tile = SUMS / columns;
    for (; row + tile <= rows; row += tile)
        add_tile(tile, columns, depth, (Scalars){a.start + row * a.row, a.row, a.step}, b, ROW(out, row));
    for (; row < rows; row++)
        add_tile(1, columns, depth, (Scalars){a.start + row * a.row, a.row, a.step}, b, ROW(out, row));
}

// out += a b
NOINLINE void add_product(int rows, int depth, int steps, Scalars a, const float *b, float *out) {
    int step = 0;
    for (; step + 2 * LANES <= steps; step += 2 * LANES) add_strip(2, rows, depth, a, b + step, out + step);
    if (step < steps) add_strip(1, rows, depth, a, b + step, out + step);
}

NOINLINE void layer_forward(const Layer *layer, Activation activation, int steps, const float *x, float *y) {
    for (int output = 0; output < layer->outputs; output++)
        for (int step = 0; step < steps; step += LANES) store(ROW(y, output) + step, splat(layer->bias[output]));
    add_product(layer->outputs, layer->inputs, steps, (Scalars){layer->weight, layer->inputs, 1}, x, y);
    for (int output = 0; output < layer->outputs && activation != LINEAR; output++)
        for (float *at = ROW(y, output); at < ROW(y, output) + steps; at += LANES)
            store(at, activate(activation, load(at)));
}

// From the gradient of an activation's output y to that of its input, in place.
NOINLINE void activation_backward(Activation activation, int features, int steps, const float *y, float *d_y) {
    for (int feature = 0; feature < features; feature++)
        for (int step = 0; step < steps; step += LANES) {
            vec out = load(ROW(y, feature) + step), d = load(ROW(d_y, feature) + step);
            store(ROW(d_y, feature) + step, activation == TANH ? d * (1 - out * out) : blend(out <= 0, splat(0), d));
        }
}

// Adds to the gradient of one output's weights from LANES inputs on. Past the last input, x has other rows.
INLINE void add_weight_gradients(const Layer *layer, int output, int input, int steps, const float *x, const float *d_y) {
    vec sums[LANES] = {0};
    for (int step = 0; step < steps; step += LANES) {
        vec d = load(ROW(d_y, output) + step);
        UNROLL for (int i = 0; i < LANES; i++) sums[i] += d * load(ROW(x, input + i) + step);
    }
    float *to = layer->d_weight + output * layer->inputs + input;
    store_some(to, layer->inputs - input, load_some(to, layer->inputs - input) + reduce_rows(sums, SUM));
}

// Adds to the layer's gradients, and to d_x unless that is NULL.
NOINLINE void layer_backward(const Layer *layer, int steps, const float *x, const float *d_y, float *d_x) {
    for (int input = 0; input < layer->inputs; input += LANES)
        for (int output = 0; output < layer->outputs; output++)
            add_weight_gradients(layer, output, input, steps, x, d_y);
    for (int output = 0; output < layer->outputs; output++) {
        vec sum = {0};
        for (int step = 0; step < steps; step += LANES) sum += load(ROW(d_y, output) + step);
        float total = 0;
        UNROLL for (int lane = 0; lane < LANES; lane++) total += sum[lane];
        layer->d_bias[output] += total;
    }
    if (d_x) add_product(layer->inputs, layer->outputs, steps, (Scalars){layer->weight, 1, layer->inputs}, d_y, d_x);
}
