// Gradient clipping and Adam's step for all of a small model's tensors in one call.
// Nothing here allocates or checks its arguments.

#include <math.h>

#include "simd.h"

// The square of a much larger gradient would be infinite, and its weight would never move again.
#define LARGEST_GRADIENT 1e18f

// As adam.py passes it.
typedef struct {
    int64_t size;
    float *weight, *grad, *mean, *square, *step;
} Entry;

static double sum_of_squares(int64_t size, const float *x) {
    double sums[8] = {0}, total = 0;
    int64_t i = 0;
    for (; i + 8 <= size; i += 8)
        for (int lane = 0; lane < 8; lane++) sums[lane] += (double)x[i + lane] * x[i + lane];
    for (; i < size; i++) total += (double)x[i] * x[i];
    for (int lane = 0; lane < 8; lane++) total += sums[lane];
    return total;
}

// `max_norm` is infinite for no clipping.
EXPORT void KERNEL(adam_step)(int count, const Entry *entries, double lr, double beta1, double beta2, double eps,
                              double max_norm) {
    double squares = 0;
    for (int t = 0; t < count && isfinite(max_norm); t++) squares += sum_of_squares(entries[t].size, entries[t].grad);
    float scale = fmin(1, max_norm / (sqrt(squares) + 1e-6)), epsilon = eps;
    float take1 = 1 - beta1, keep2 = beta2, take2 = 1 - beta2;
    for (const Entry *entry = entries; entry < entries + count; entry++) {
        double step = ++*entry->step;
        float rate = lr / (1 - pow(beta1, step)), correction = 1 / sqrt(1 - pow(beta2, step));
        float *restrict weight = entry->weight, *restrict mean = entry->mean, *restrict square = entry->square;
        const float *restrict grads = entry->grad;
        for (int64_t i = 0; i < entry->size; i++) {
            float grad = grads[i] * scale;
            grad = fabsf(grad) > LARGEST_GRADIENT ? copysignf(LARGEST_GRADIENT, grad) : grad;
            mean[i] += take1 * (grad - mean[i]);
            square[i] = keep2 * square[i] + take2 * grad * grad;
            weight[i] -= rate * mean[i] / (sqrtf(square[i]) * correction + epsilon);
        }
    }
}
