// The hidden layers' activations, and their derivatives.
#pragma once

#include "../vector_math.h"

typedef enum { LINEAR, TANH, RELU, ELU, SILU } Activation; // These numbers must match mlp.py.

// e^x for x <= 0.
INLINE vec decay(vec x) { return exp_floored(at_least(splat(EXP_FLOOR), x)); }

// `note` is what the backward pass needs. It is the output itself, except for SiLU, where it is the
// derivative.
typedef struct {
    vec output, note;
} Activated;

INLINE Activated activate(Activation activation, vec x) {
    ivec sign = (ivec)x & INT32_MIN;
    vec size = (vec)((ivec)x ^ sign), y = x;
    if (activation == RELU) y = at_least(splat(0), x);
    if (activation == ELU) y = blend(x > 0, x, decay(x) - 1);
    if (activation == TANH) {
        vec e = decay(-2 * size);
        y = (vec)((ivec)((1 - e) / (1 + e)) | sign);
    }
    if (activation != SILU) return (Activated){y, y};
    vec e = decay(-size), sigmoid = blend(x > 0, splat(1), e) / (1 + e);
    y = x * sigmoid;
    return (Activated){y, sigmoid + y * (1 - sigmoid)};
}

// Converts the gradient of an activation's output to the gradient of its input.
INLINE vec through(Activation activation, vec note, vec d) {
    if (activation == RELU) return blend(note <= 0, splat(0), d);
    if (activation == ELU) return blend(note > 0, d, d * (note + 1));
    return d * (activation == TANH ? 1 - note * note : note);
}
