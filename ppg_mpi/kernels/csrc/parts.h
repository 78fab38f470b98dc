// Weighted means of float32 gradients, taken in float64 as parallel/flat_gradient.py describes.
#pragma once

#include <math.h>

#include "encoder/counts.h"

#define SPAN 1024 // Vectors are processed in pieces of this many numbers, whose sums stay in the cache.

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

// One rank's gradient over `count` samples: their float64 `total` if `in_total` is set, and otherwise their
// `mean`. This layout must match sums.py.
typedef struct {
    float *mean;
    const double *total;
    double count;
    int64_t in_total;
} Part;

// Sums entries [start, start + size) of all parts, weighted by their counts, and returns the total count. A
// part whose count is 0 is not read.
static double sum_parts(int64_t start, int64_t size, int parts, const Part *part, double *restrict sum) {
    double count = 0;
    for (const Part *one = part; one < part + parts; count += one++->count) {
        if (!one->count) continue;
        if (!one->in_total) add_part(size, sum, one->mean + start, one->count, count == 0);
        else if (count == 0) memcpy(sum, one->total + start, size * sizeof(double));
        else for (int64_t i = 0; i < size; i++) sum[i] += one->total[start + i];
    }
    // With no samples the sum is -0.0, because adding that changes no number, not even the sign of a zero.
    for (int64_t i = 0; i < size && count == 0; i++) sum[i] = -0.0;
    return count;
}
