// Adam's step for all of a model's tensors in one call, with the clipping or the mean over ranks before it.
// Nothing here allocates or checks its arguments.

#include "parts.h"

// The square of a much larger gradient would be infinite, and its weight would never move again.
#define LARGEST_GRADIENT 1e18f

// These two are as adam.py passes them.
typedef struct {
    double lr, beta1, beta2, eps;
} Group;

typedef struct {
    int64_t size, offset, group; // The offset is that of its gradient in the flat vector.
    float *weight, *grad, *mean, *square, *step;
    float *slot; // Where new weights pass to the host's other ranks, or NULL.
} Entry;

typedef struct {
    float scale, take1, keep2, take2, rate, correction, epsilon;
} Factors;

static double sum_of_squares(int64_t size, const float *x) {
    double sums[8] = {0}, total = 0;
    int64_t i = 0;
    for (; i + 8 <= size; i += 8)
        for (int lane = 0; lane < 8; lane++) sums[lane] += (double)x[i + lane] * x[i + lane];
    for (; i < size; i++) total += (double)x[i] * x[i];
    for (int lane = 0; lane < 8; lane++) total += sums[lane];
    return total;
}

NOINLINE void step_piece(int64_t size, Factors f, float *restrict weight, const float *restrict grads,
                         float *restrict mean, float *restrict square) {
    for (int64_t i = 0; i < size; i++) {
        float grad = grads[i] * f.scale;
        grad = fabsf(grad) > LARGEST_GRADIENT ? copysignf(LARGEST_GRADIENT, grad) : grad;
        mean[i] += f.take1 * (grad - mean[i]);
        square[i] = f.keep2 * square[i] + f.take2 * grad * grad;
        weight[i] -= f.rate * mean[i] / (sqrtf(square[i]) * f.correction + f.epsilon);
    }
}

// A tensor is always cut into the same pieces of SPAN numbers, so the ranks' shares change no bit.
// A piece belongs to the share [start, end) of the flat vector in which it begins.
INLINE int is_own(const Entry *entry, int64_t at, int64_t start, int64_t end) {
    return start <= entry->offset + at && entry->offset + at < end;
}

// Steps one share. Its gradient is the mean of the parts, or with none the entries' own, which may be clipped.
// `max_norm` is infinite for no clipping.
EXPORT void KERNEL(adam_step)(int count, const Entry *entries, int64_t start, int64_t end, const Group *groups,
                              double max_norm, int parts, const Part *part) {
    double squares = 0, sum[SPAN];
    float mean[SPAN];
    for (int t = 0; t < count && isfinite(max_norm); t++) squares += sum_of_squares(entries[t].size, entries[t].grad);
    float scale = fmin(1, max_norm / (sqrt(squares) + 1e-6));
    for (const Entry *entry = entries; entry < entries + count; entry++) {
        Group g = groups[entry->group];
        double step = ++*entry->step;
        Factors factors = {scale, 1 - g.beta1, g.beta2, 1 - g.beta2,
                           g.lr / (1 - pow(g.beta1, step)), 1 / sqrt(1 - pow(g.beta2, step)), g.eps};
        for (int64_t at = 0; at < entry->size; at += SPAN) {
            if (!is_own(entry, at, start, end)) continue;
            int64_t size = smaller(SPAN, entry->size - at);
            if (parts) divide(size, sum, sum_parts(entry->offset + at, size, parts, part, sum), mean);
            step_piece(size, factors, entry->weight + at, parts ? mean : entry->grad + at, entry->mean + at,
                       entry->square + at);
            if (entry->slot) memcpy(entry->slot + at, entry->weight + at, size * sizeof(float));
        }
    }
}

// Takes the weights of all other shares from the slots.
EXPORT void KERNEL(adam_collect)(int count, const Entry *entries, int64_t start, int64_t end) {
    for (const Entry *entry = entries; entry < entries + count; entry++)
        for (int64_t at = 0; at < entry->size; at += SPAN)
            if (!is_own(entry, at, start, end))
                memcpy(entry->weight + at, entry->slot + at, smaller(SPAN, entry->size - at) * sizeof(float));
}
