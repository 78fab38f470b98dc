// Vector exp and log to float32's precision, and reductions of LANES rows at once.
#pragma once

#include <math.h>
#ifdef __SSE__
#include <immintrin.h>
#endif

#include "simd.h"

// The exp functions return exactly 0 at this input. Clamping to it turns a masked action's 0 * -inf, which is
// NaN, into 0 * EXP_FLOOR.
#define EXP_FLOOR -88.0f

typedef uint32_t bits __attribute__((vector_size(4 * LANES)));

INLINE ivec lane_numbers(void) {
    ivec numbers;
    UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// at_least and at_most both give x if it is NaN.
INLINE vec at_least(vec bound, vec x) {
    // On x86 this is one instruction, which compilers do not find from the blend.
#if LANES == 16
    return _mm512_max_ps(bound, x);
#elif LANES == 8
    return _mm256_max_ps(bound, x);
#elif defined(__SSE__)
    return _mm_max_ps(bound, x);
#else
    return blend(bound > x, bound, x);
#endif
}

INLINE vec at_most(vec bound, vec x) { return blend(bound < x, bound, x); }

// Loads only the first `count` lanes, for the end of an array. The other lanes are 0.
INLINE vec load_some(const float *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float lanes[LANES] = {0};
    memcpy(lanes, from, count * sizeof(float));
    return load(lanes);
}

INLINE void store_some(float *to, int64_t count, vec x) {
    if (__builtin_expect(count >= LANES, 1)) {
        store(to, x);
        return;
    }
    float lanes[LANES];
    store(lanes, x);
    memcpy(to, lanes, count * sizeof(float));
}

// For EXP_FLOOR <= x <= 0: e^x = 2^n e^r with n whole and |r| <= log(2) / 2.
INLINE vec exp_floored(vec x) {
    // Adding 1.5 * 2^23 rounds to a whole number, and leaves n + 127, the exponent of 2^n, in the low bits.
    const float rounder = 0x1.8p23f + 127;
    vec rounded = x * (float)M_LOG2E + rounder, n = rounded - rounder;
    // log(2) in two pieces, of which the first is short enough to make its product exact.
    vec r = x - n * 0x1.62ep-1f - n * (float)(M_LN2 - 0x1.62ep-1);
    // The polynomial of this form with the least relative error on that range, about 1e-7.
    vec series = 1 + r * (1 + r * (0.499992316f + r * (0.166671145f + r * (0.0418901347f + r * 0.00831253245f))));
    return series * (vec)((bits)rounded << 23);
}

// Like exp_floored, but with a dependency chain two thirds as long, which is what limits a loop's speed. It
// uses log(2) in one piece, so its relative error grows by 3e-9 |x|, which is negligible in a softmax.
INLINE vec exp_quickly(vec x) {
    const float rounder = 0x1.8p23f + 127;
    vec rounded = x * (float)M_LOG2E + rounder, r = x - (rounded - rounder) * (float)M_LN2, square = r * r;
    vec upper = (0.499992316f + r * 0.166671145f) + square * (0.0418901347f + r * 0.00831253245f);
    return ((1 + r) + square * upper) * (vec)((bits)rounded << 23);
}

INLINE vec exp_any(vec x) {
    ivec positive = x > 0;
    vec small = exp_floored(at_least(splat(EXP_FLOOR), blend(positive, -x, x)));
    return blend(positive, 1 / small, small);
}

// For x >= 1: log x = n log 2 + 2 atanh((m - 1) / (m + 1)), where m = x / 2^n is within sqrt(2) of 1.
INLINE vec log_from_one(vec x) {
    ivec n = ((ivec)x - (ivec)splat(M_SQRT1_2)) >> 23;
    vec m = (vec)((ivec)x - (n << 23)), s = (m - 1) / (m + 1), q = s * s;
    vec series = 2 + q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7 + q * (2.0f / 9))));
    return blend(x == x, __builtin_convertvector(n, vec) * (float)M_LN2 + s * series, x);
}

// Picks lanes by index: indices below LANES select from a, and the others from b. The indices must be
// constants.
INLINE vec shuffle(vec a, vec b, ivec numbers) {
#ifdef __clang__
    vec picked;
    UNROLL for (int lane = 0; lane < LANES; lane++) picked[lane] = (numbers[lane] < LANES ? a : b)[numbers[lane] % LANES];
    return picked;
#else
    return __builtin_shuffle(a, b, numbers);
#endif
}

typedef enum { SUM, MAX } Reduction;

INLINE vec combine(Reduction reduction, vec a, vec b) { return reduction == SUM ? a + b : at_least(a, b); }

// Reduces a vector's lanes pairwise. After each step, the lower half of the active lanes holds the results.
INLINE float reduce_lanes(vec x, Reduction reduction) {
    UNROLL for (int half = LANES / 2; half > 0; half /= 2) x = combine(reduction, x, shuffle(x, x, lane_numbers() + half));
    return x[0];
}

// In each group of four lanes, combines a0 with a1, a2 with a3, b0 with b1, and b2 with b3. Shuffles within
// such groups are the fastest.
INLINE vec pair_lanes(Reduction reduction, vec a, vec b) {
    ivec lane = lane_numbers(), even = (lane & ~3) + 2 * (lane & 1) + LANES / 2 * (lane & 2);
    return combine(reduction, shuffle(a, b, even), shuffle(a, b, even + 1));
}

// Combines each group of four lanes with its neighbour: first the groups of a, and then those of b.
INLINE vec pair_groups(Reduction reduction, vec a, vec b) {
    ivec lane = lane_numbers(), even = lane + (lane & ~3);
    return combine(reduction, shuffle(a, b, even), shuffle(a, b, even + 4));
}

typedef float quad __attribute__((vector_size(16), aligned(4)));

// The sum of each of four vectors' lanes, taken in pairs.
INLINE quad sum_four(const vec rows[4]) {
    union {
        vec whole;
        quad groups[LANES / 4];
    } sums = {pair_lanes(SUM, pair_lanes(SUM, rows[0], rows[1]), pair_lanes(SUM, rows[2], rows[3]))};
#if LANES == 16
    return (sums.groups[0] + sums.groups[1]) + (sums.groups[2] + sums.groups[3]);
#elif LANES == 8
    return sums.groups[0] + sums.groups[1];
#else
    return sums.groups[0];
#endif
}

// Lane i of the result reduces rows[i], which is overwritten. This takes one step a row, where
// reducing each vector alone takes log2(LANES): with few actions, that would be most of the work.
INLINE vec reduce_rows(vec rows[LANES], Reduction reduction) {
    UNROLL for (int step = 0; step < LANES - 1; step++) {
        // rows is a circular queue: take two, add one.
        vec a = rows[2 * step % LANES], b = rows[(2 * step + 1) % LANES];
        rows[step] = step < LANES * 3 / 4 ? pair_lanes(reduction, a, b) : pair_groups(reduction, a, b);
    }
    return rows[LANES - 2];
}
