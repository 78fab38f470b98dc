// The Adam update of all of a model's tensors in one call, which can first clip the gradient or average it
// over ranks. Nothing here allocates memory or checks its arguments.

#include "parts.h"

// Gradients are clamped to this. The square of a much larger one would overflow, which would freeze its
// weight.
#define LARGEST_GRADIENT 1e18f

// The layouts of Group and Entry must match what adam.py passes.
typedef struct {
    double lr, beta1, beta2, eps;
} Group;

typedef struct {
    int64_t size, offset, group; // `offset` locates this tensor's gradient in the flat vector.
    float *weight, *grad, *mean, *square, *step;
    float *slot; // Shared memory through which the new weights reach the host's other ranks, or NULL.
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

// A tensor is always cut into the same pieces of SPAN numbers, so the results are bit-identical however the
// ranks divide the work. A piece belongs to the rank in whose range [start, end) of the flat vector it
// begins.
INLINE int is_own(const Entry *entry, int64_t at, int64_t start, int64_t end) {
    return start <= entry->offset + at && entry->offset + at < end;
}

// Updates the weights in the range [start, end). If `parts` > 0, the gradient is the mean of the ranks'
// parts. Otherwise it is the entries' own gradient, clipped to `max_norm`, which is infinite for no clipping.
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

// Copies the weights outside [start, end), which other ranks have updated, from the slots.
EXPORT void KERNEL(adam_collect)(int count, const Entry *entries, int64_t start, int64_t end) {
    for (const Entry *entry = entries; entry < entries + count; entry++)
        for (int64_t at = 0; at < entry->size; at += SPAN)
            if (!is_own(entry, at, start, end))
                memcpy(entry->weight + at, entry->slot + at, smaller(SPAN, entry->size - at) * sizeof(float));
}
