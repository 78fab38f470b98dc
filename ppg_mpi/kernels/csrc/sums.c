// Weighted means of float32 gradients, taken in float64 as parallel/flat_gradient.py describes.
// Nothing here allocates or checks its arguments.

#include <math.h>

#include "encoder/counts.h"

#define SPAN 1024 // Numbers whose sums stay in the cache.

INLINE void add_part(int64_t size, double *restrict sum, const float *restrict part, double count, int first) {
    if (first)
        for (int64_t i = 0; i < size; i++) sum[i] = part[i] * count;
    else
        for (int64_t i = 0; i < size; i++) sum[i] += part[i] * count;
}

INLINE void divide(int64_t size, const double *restrict sum, double count, float *restrict mean) {
    int exponent;
    if (frexp(count, &exponent) == 0.5) // Only a power of two has an exact reciprocal.
        for (int64_t i = 0; i < size; i++) mean[i] = sum[i] * (1 / count);
    else
        for (int64_t i = 0; i < size; i++) mean[i] = sum[i] / count;
}

// sum += count part; or if `first`, sum = count part.
EXPORT void KERNEL(sum_add)(int64_t size, double *sum, const float *part, double count, int first) {
    add_part(size, sum, part, count, first);
}

EXPORT void KERNEL(sum_divide)(int64_t size, const double *sum, double count, float *mean) {
    divide(size, sum, count, mean);
}

// As sums.py passes it. A rank has the `mean` of `count` samples or, if that is `in_total`, their `total`.
typedef struct {
    float *mean;
    const double *total;
    double count;
    int64_t in_total;
} Part;

// Of `size` numbers from `start` on. Returns the count of samples. A part whose count is 0 is not read.
static double sum_parts(int64_t start, int64_t size, int parts, const Part *part, double *restrict sum) {
    double count = 0;
    for (const Part *one = part; one < part + parts; count += one++->count) {
        if (!one->count) continue;
        if (!one->in_total) add_part(size, sum, one->mean + start, one->count, count == 0);
        else if (count == 0) memcpy(sum, one->total + start, size * sizeof(double));
        else for (int64_t i = 0; i < size; i++) sum[i] += one->total[start + i];
    }
    for (int64_t i = 0; i < size && count == 0; i++) sum[i] = -0.0; // Adding it changes nothing, not even a sign.
    return count;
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

// Joins `count` arrays in `to`. One that is NULL gives -0.0. Returns the largest size of a number, or NaN.
EXPORT float KERNEL(pack)(int count, const int64_t *sizes, const void *const *arrays, void *to) {
    // Without its sign, a float's bits are in the order of its size, and NaN comes last.
    int32_t largest = 0, *restrict out = to;
    for (int a = 0; a < count; out += sizes[a++]) {
        const int32_t *restrict from = arrays[a];
        int64_t size = sizes[a];
        if (!from) for (int64_t i = 0; i < size; i++) out[i] = INT32_MIN;
        else
            for (int64_t i = 0; i < size; i++) {
                int32_t bits = (out[i] = from[i]) & INT32_MAX;
                largest = bits > largest ? bits : largest;
            }
    }
    float result;
    memcpy(&result, &largest, sizeof result);
    return result;
}
