// Declares dense.c's matrix product for the other kernels.
#pragma once

#include "simd.h"

// y = x weight^T, where x is [frame][input], weight is [output][input] and y is [frame][output].
EXPORT void KERNEL(dense_forward)(int64_t frames, int64_t inputs, int64_t outputs, const float *x,
                                  const float *weight, float *y, int threads);
