// Packing gradients into one vector, and summing such vectors. Nothing here allocates or checks its arguments.

#include "parts.h"

// sum += count part; or if `first`, sum = count part.
EXPORT void KERNEL(sum_add)(int64_t size, double *sum, const float *part, double count, int first) {
    add_part(size, sum, part, count, first);
}

EXPORT void KERNEL(sum_divide)(int64_t size, const double *sum, double count, float *mean) {
    divide(size, sum, count, mean);
}

EXPORT void KERNEL(span_sum)(int64_t start, int64_t end, int parts, const Part *part, double *sum) {
    for (int64_t at = start; at < end; at += SPAN) sum_parts(at, smaller(SPAN, end - at), parts, part, sum + at - start);
}

// Replaces [start, end) of every part's mean by the mean of all.
EXPORT void KERNEL(span_mean)(int64_t start, int64_t end, int parts, const Part *part) {
    double sum[SPAN];
    for (; start < end; start += SPAN) {
        int64_t size = smaller(SPAN, end - start);
        divide(size, sum, sum_parts(start, size, parts, part, sum), part[0].mean + start);
        for (int p = 1; p < parts; p++) memcpy(part[p].mean + start, part[0].mean + start, size * sizeof(float));
    }
}

// Returns the bits of the larger absolute value. Without the sign bit, floats sort like their bits, with NaN
// last.
INLINE int32_t larger_size(int32_t largest, int32_t bits) { return (bits &= INT32_MAX) > largest ? bits : largest; }

// Concatenates `count` float arrays into `to`. A NULL array is written as -0.0, and an array may already be
// in its place. Returns the largest absolute value, or NaN if there is one.
EXPORT float KERNEL(pack)(int count, const int64_t *sizes, const void *const *arrays, void *to) {
    int32_t largest = 0, *out = to;
    for (int a = 0; a < count; out += sizes[a++]) {
        const int32_t *from = arrays[a];
        int64_t size = sizes[a];
        if (!from) for (int64_t i = 0; i < size; i++) out[i] = INT32_MIN;
        else if (from == out) for (int64_t i = 0; i < size; i++) largest = larger_size(largest, from[i]);
        else for (int64_t i = 0; i < size; i++) largest = larger_size(largest, out[i] = from[i]);
    }
    float result;
    memcpy(&result, &largest, sizeof result);
    return result;
}
