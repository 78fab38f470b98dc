// The SOAP optimiser's update of one parameter. training/soap.py has the torch version, and refreshes the
// eigenbases. Each result is summed in one fixed order. Nothing here allocates memory or checks its
// arguments.

#include <math.h>

#include "encoder/counts.h"
#include "encoder/matmul.h"

#define ROWS 4
#define COLUMNS (SUMS / ROWS)
#define STRIP (COLUMNS * LANES) // Columns of a product that are computed together.
#define DEPTH 128               // Rows of a strip that are copied together.

// The layouts of Settings and Weight must match what soap.py passes.
typedef struct {
    double lr, beta1, beta2, eps, covariance_decay, warm_up_updates, largest_step, largest_gradient;
} Settings;

typedef struct {
    int64_t rows, columns;
    float *weight, *grad, *mean, *square;
    int64_t *step;
    float *covariances[2], *bases[2]; // NULL for a side that is not rotated.
} Weight;

INLINE Scalars as_it_is(const float *matrix, int64_t columns) { return (Scalars){matrix, columns, 1}; }
INLINE Scalars transposed(const float *matrix, int64_t columns) { return (Scalars){matrix, 1, columns}; }

// Copies `depth` rows of `width` numbers, each followed by zeros up to `vectors` whole vectors.
INLINE void copy_strip(Scalars b, int depth, int width, int vectors, vec *strip) {
    float *to = (float *)strip;
    int length = vectors * LANES;
    if (width < length) memset(to, 0, depth * length * sizeof(float));
    if (b.step == 1)
        for (int k = 0; k < depth; k++) memcpy(to + k * length, b.start + k * b.row, width * sizeof(float));
    else
        // Transpose in blocks, so that both the source and the copy stay in the cache.
        for (int first = 0; first < depth; first += 16)
            for (int j = 0; j < width; j++)
                for (int k = first; k < smaller(depth, first + 16); k++) to[k * length + j] = b.start[k + j * b.step];
}

// out = keep * out + scale * a * strip, for `rows` rows. `rows` and `vectors` must be constants.
INLINE void multiply_block(int rows, int vectors, int depth, int width, Scalars a, const vec *strip, float keep,
                           float scale, float *out, int64_t stride) {
    vec sums[SUMS] = {0};
    multiply_add(sums, rows, vectors, depth, a, (Vectors){strip, 1, vectors});
    UNROLL for (int s = 0; s < rows * vectors; s++) {
        float *to = out + s / vectors * stride + s % vectors * LANES;
        int count = width - s % vectors * LANES;
        vec sum = sums[s] * scale;
        if (count >= LANES) store(to, keep ? load(to) * keep + sum : sum);
        else
            for (int lane = 0; lane < count; lane++) to[lane] = keep ? to[lane] * keep + sum[lane] : sum[lane];
    }
}

INLINE void multiply_strip(int vectors, int64_t rows, int depth, int width, Scalars a, Scalars b, float keep,
                           float scale, float *out, int64_t stride) {
    vec strip[DEPTH * COLUMNS];
    copy_strip(b, depth, width, vectors, strip);
    int64_t row = 0;
    for (; row + ROWS <= rows; row += ROWS, a.start += ROWS * a.row)
        multiply_block(ROWS, vectors, depth, width, a, strip, keep, scale, out + row * stride, stride);
    for (; row < rows; row++, a.start += a.row)
        multiply_block(1, vectors, depth, width, a, strip, keep, scale, out + row * stride, stride);
}

// out = keep * out + scale * a * b, where a is (rows, inner) and b is (inner, columns).
NOINLINE void multiply(int64_t rows, int64_t inner, int64_t columns, Scalars a, Scalars b, float keep, float scale,
                       float *out) {
    for (int64_t column = 0; column < columns; column += STRIP)
        for (int64_t k = 0; k < inner; k += DEPTH) {
            int width = smaller(STRIP, columns - column), depth = smaller(DEPTH, inner - k);
            Scalars left = {a.start + k * a.step, a.row, a.step};
            Scalars right = {b.start + k * b.row + column * b.step, b.row, b.step};
            float kept = k ? 1 : keep;
            if (width <= STRIP / 2)
                multiply_strip(COLUMNS / 2, rows, depth, width, left, right, kept, scale, out + column, columns);
            else multiply_strip(COLUMNS, rows, depth, width, left, right, kept, scale, out + column, columns);
        }
}

INLINE float within(float x, float limit) { return x > limit ? limit : x < -limit ? -limit : x; }

static void copy_gradient(const Weight *w, float limit, float *restrict grad) {
    for (int64_t i = 0; i < w->rows * w->columns; i++) grad[i] = within(w->grad[i], limit);
}

// Both exported functions take a scratch buffer of four times the parameter's size.

EXPORT void KERNEL(soap_update_covariances)(const Settings *settings, const Weight *w, float *scratch) {
    int64_t m = w->rows, n = w->columns;
    float keep = settings->covariance_decay, take = 1 - settings->covariance_decay;
    copy_gradient(w, settings->largest_gradient, scratch);
    if (w->covariances[0]) multiply(m, n, m, as_it_is(scratch, n), transposed(scratch, n), keep, take, w->covariances[0]);
    if (w->covariances[1]) multiply(n, m, n, transposed(scratch, n), as_it_is(scratch, n), keep, take, w->covariances[1]);
}

INLINE void swap(float **a, float **b) {
    float *first = *a;
    *a = *b;
    *b = first;
}

EXPORT void KERNEL(soap_move)(const Settings *settings, const Weight *w, float *scratch) {
    int64_t m = w->rows, n = w->columns, size = m * n;
    const float *left = w->bases[0], *right = w->bases[1];
    double step = ++*w->step;
    float take1 = 1 - settings->beta1, keep2 = settings->beta2, take2 = 1 - settings->beta2;
    float correction1 = 1 - pow(settings->beta1, step), inverse_correction2 = 1 / (1 - pow(settings->beta2, step));
    float rate = settings->lr * fmin(1, step / settings->warm_up_updates);
    float eps = settings->eps, largest = settings->largest_step;

    // `now` holds the gradient and then its running mean. Each product writes to `next`, and the two swap.
    float *now = scratch, *next = scratch + 2 * size, *restrict mean = w->mean, *restrict square = w->square;
    copy_gradient(w, settings->largest_gradient, now);
    for (int64_t i = 0; i < size; i++) now[size + i] = mean[i] += take1 * (now[i] - mean[i]);
    if (left) {
        for (int64_t at = 0; at < 2 * size; at += size)
            multiply(m, m, n, transposed(left, m), as_it_is(now + at, n), 0, 1, next + at);
        swap(&now, &next);
    }
    if (right) {
        multiply(2 * m, n, n, as_it_is(now, n), as_it_is(right, n), 0, 1, next);
        swap(&now, &next);
    }
    for (int64_t i = 0; i < size; i++) {
        square[i] = keep2 * square[i] + take2 * now[i] * now[i];
        next[i] = now[size + i] / ((sqrtf(square[i] * inverse_correction2) + eps) * correction1);
    }
    for (int64_t i = 0; i < size; i++) now[i] = within(next[i], largest);
    if (left) {
        multiply(m, m, n, as_it_is(left, m), as_it_is(now, n), 0, 1, next);
        swap(&now, &next);
    }
    if (right) {
        multiply(m, n, n, as_it_is(now, n), transposed(right, n), 0, 1, next);
        swap(&now, &next);
    }
    for (int64_t i = 0; i < size; i++) w->weight[i] -= rate * now[i];
}
