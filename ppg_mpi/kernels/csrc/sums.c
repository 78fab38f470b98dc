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

// Replaces [start, end) of every part by their mean. A part whose count is 0 is not read.
EXPORT void KERNEL(mean_in_place)(int64_t start, int64_t end, int parts, float *const *part, const double *counts) {
    double sum[SPAN];
    for (; start < end; start += SPAN) {
        int64_t size = smaller(SPAN, end - start);
        double total = 0;
        for (int p = 0; p < parts; total += counts[p++])
            if (counts[p]) add_part(size, sum, part[p] + start, counts[p], total == 0);
        divide(size, sum, total, part[0] + start);
        for (int p = 1; p < parts; p++) memcpy(part[p] + start, part[0] + start, size * sizeof(float));
    }
}
