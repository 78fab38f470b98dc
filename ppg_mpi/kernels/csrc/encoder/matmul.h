// The register-blocked inner loop of the kernels' matrix products.
#pragma once

#include "../simd.h"

// Sums held in registers: enough to hide the latency of a multiply-add, with room left for the operands.
#define SUMS (LANES == 16 ? 16 : 8)

typedef struct {
    const float *start;
    ptrdiff_t row, step;
} Scalars;

typedef struct {
    const vec *start;
    ptrdiff_t column, step;
} Vectors;

// sums[row][column] += a[row][step] * b[step][column] over all steps. `rows` and `columns` must be constants.
INLINE void multiply_add(vec *sums, int rows, int columns, int steps, Scalars a, Vectors b) {
    _Pragma("GCC unroll 1") for (int step = 0; step < steps; step++) {
        UNROLL for (int row = 0; row < rows; row++) {
            vec factor = splat(a.start[row * a.row + step * a.step]);
            UNROLL for (int column = 0; column < columns; column++)
                sums[row * columns + column] += factor * b.start[column * b.column + step * b.step];
        }
    }
}
