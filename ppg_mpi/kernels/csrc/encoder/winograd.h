// Winograd's F(4, 3) in one dimension: 4 outputs of a 3-tap filter from 6 products,
//     outputs = points_to_outputs(taps_to_points(taps) * inputs_to_points(inputs)).
// Applied to columns and then rows, it gives a 4 x 4 tile from 36 products instead of 144.
#pragma once

#include "../simd.h"

#define SPAN 6 // The number of inputs of one tile, and of points, in each dimension.
#define POINTS (SPAN * SPAN)

// Polynomials are evaluated at 0, P, -P, Q, -Q and infinity. Points this near to 1 keep the powers, and so
// the rounding errors, small. Binary fractions make every factor in the pixels' transforms exact.
#define P_ 0.625
#define Q_ 1.5
static const float P = P_, P2 = P_ * P_, P3 = P_ * P_ * P_;
static const float Q = Q_, Q2 = Q_ * Q_, Q3 = Q_ * Q_ * Q_;
static const float P2_PLUS_Q2 = P_ * P_ + Q_ * Q_, P2_TIMES_Q2 = P_ * P_ * Q_ * Q_;
// The reciprocals of the denominators in Lagrange's interpolation formula.
static const float ZERO_SCALE = 1 / (P_ * P_ * Q_ * Q_);
static const float P_SCALE = 0.5 / (P_ * P_ * (P_ * P_ - Q_ * Q_));
static const float Q_SCALE = 0.5 / (Q_ * Q_ * (Q_ * Q_ - P_ * P_));

// Each transform reads consecutive vectors and writes to every `step`-th one. That transposes the tile, and
// the second pass of a 2D transform transposes it back.

INLINE void inputs_to_points(const vec in[SPAN], vec *out, ptrdiff_t step) {
    vec p_even = in[4] - Q2 * in[2], p_odd = in[3] - Q2 * in[1];
    vec q_even = in[4] - P2 * in[2], q_odd = in[3] - P2 * in[1];
    out[0] = in[4] + P2_TIMES_Q2 * in[0] - P2_PLUS_Q2 * in[2];
    out[step] = p_even + P * p_odd;
    out[2 * step] = p_even - P * p_odd;
    out[3 * step] = q_even + Q * q_odd;
    out[4 * step] = q_even - Q * q_odd;
    out[5 * step] = in[5] + P2_TIMES_Q2 * in[1] - P2_PLUS_Q2 * in[3];
}

INLINE void points_to_outputs(const vec in[SPAN], vec *out, ptrdiff_t step) {
    vec p_even = in[1] + in[2], p_odd = in[1] - in[2];
    vec q_even = in[3] + in[4], q_odd = in[3] - in[4];
    out[0] = in[0] + p_even + q_even;
    out[step] = P * p_odd + Q * q_odd;
    out[2 * step] = P2 * p_even + Q2 * q_even;
    out[3 * step] = in[5] + P3 * p_odd + Q3 * q_odd;
}

// The transpose of points_to_outputs.
INLINE void outputs_to_points(const vec in[4], vec *out, ptrdiff_t step) {
    vec p_even = in[0] + P2 * in[2], p_odd = in[1] + P2 * in[3];
    vec q_even = in[0] + Q2 * in[2], q_odd = in[1] + Q2 * in[3];
    out[0] = in[0];
    out[step] = p_even + P * p_odd;
    out[2 * step] = p_even - P * p_odd;
    out[3 * step] = q_even + Q * q_odd;
    out[4 * step] = q_even - Q * q_odd;
    out[5 * step] = in[3];
}

INLINE void taps_to_points(const vec in[3], vec *out, ptrdiff_t step) {
    vec p_even = in[0] + P2 * in[2], q_even = in[0] + Q2 * in[2];
    out[0] = ZERO_SCALE * in[0];
    out[step] = P_SCALE * (p_even + P * in[1]);
    out[2 * step] = P_SCALE * (p_even - P * in[1]);
    out[3 * step] = Q_SCALE * (q_even + Q * in[1]);
    out[4 * step] = Q_SCALE * (q_even - Q * in[1]);
    out[5 * step] = in[2];
}

// The transpose of taps_to_points.
INLINE void points_to_taps(const vec in[SPAN], vec *out, ptrdiff_t step) {
    vec p_even = P_SCALE * (in[1] + in[2]), p_odd = P_SCALE * (in[1] - in[2]);
    vec q_even = Q_SCALE * (in[3] + in[4]), q_odd = Q_SCALE * (in[3] - in[4]);
    out[0] = ZERO_SCALE * in[0] + p_even + q_even;
    out[step] = P * p_odd + Q * q_odd;
    out[2 * step] = in[5] + P2 * p_even + Q2 * q_even;
}
