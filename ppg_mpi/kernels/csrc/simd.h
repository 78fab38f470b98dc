// Vectors as wide as the instruction set that this file is being compiled for.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif

// `EXPORT void KERNEL(name)(...)` defines one function per instruction set, such as name_avx2, and library.py
// picks one. Every other function must be static.
#define EXPORT __attribute__((visibility("default")))
#define JOIN_(a, b) a##_##b
#define JOIN(a, b) JOIN_(a, b)
#define KERNEL(name) JOIN(name, INSTRUCTION_SET)

#define INLINE static inline __attribute__((always_inline))
// A hot loop that is not inlined keeps the registers to itself, and shows by name in profiles.
#define NOINLINE static __attribute__((noinline))
// UNROLL is for loops over arrays of vectors, which stay in registers only if every index is a constant.
#ifdef __clang__ // Given a count, clang unrolls before inlining has made the bounds constant.
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 36")
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES))); // Comparisons give 0 or -1 in each lane.
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE vec load(const float *from) { return *(const unaligned_vec *)from; }
INLINE void store(float *to, vec x) { *(unaligned_vec *)to = x; }
INLINE vec splat(float x) { return x - (vec){0}; }

// In each lane: mask ? yes : no.
INLINE vec blend(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
