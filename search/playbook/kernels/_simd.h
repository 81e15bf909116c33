// Float vectors as wide as the CPU has them, written with the vector extensions of GCC and Clang.
#pragma once
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#if defined(__AVX512F__) || (defined(__AVX__) && LANES <= 8)
#define IS_AVX
#endif

using Int = int64_t;
typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

constexpr float INF = __builtin_inff();
constexpr float LOG2E = 1.44269504f;

INLINE Int lesser(Int a, Int b) { return a < b ? a : b; }
INLINE Int greater(Int a, Int b) { return a > b ? a : b; }
INLINE Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
INLINE Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Ints lane_numbers() {
    Ints numbers{};
    UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

// Both give `x` where either operand is NaN.
INLINE Vec at_least(Vec x, Vec bound) {
#ifdef IS_AVX
    // Given a constant bound, GCC would compare and blend.
    asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));
    return x;
#else
    return bound > x ? bound : x;
#endif
}

INLINE Vec at_most(Vec x, Vec bound) { return bound < x ? bound : x; }

INLINE Vec load(const float* from, Int count = LANES, float padding = 0) {
    Vec x = splat(padding);
    memcpy(&x, from, count * sizeof(float));
    return x;
}

INLINE void store(float* to, Vec x, Int count = LANES) { memcpy(to, &x, count * sizeof(float)); }

// Calls body(start, count) for each vector of a row. Only in the last call is `count` not a constant.
template <class Body>
INLINE void for_vectors(Int length, Body body) {
    Int start = 0;
    for (; start + LANES <= length; start += LANES) body(start, LANES);
    if (start < length) body(start, length - start);
}

INLINE float lane_sum(Vec x) {
    typedef float Four __attribute__((vector_size(16)));
    Four sum = {x[0], x[1], x[2], x[3]};
    UNROLL for (int i = 4; i < LANES; i += 4) sum += Four{x[i], x[i + 1], x[i + 2], x[i + 3]};
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float lane_max(Vec x) {
    float most = x[0];
    UNROLL for (int i = 1; i < LANES; i++) most = x[i] > most ? x[i] : most;
    return most;
}

// The sum of term(x) over a row, where term(padding) is zero. Summing by blocks keeps long rows accurate.
template <class Term>
INLINE float row_sum(const float* x, Int length, float padding, Term term) {
    double total = 0;
    for (Int block = 0; block < length; block += 4096) {
        const Int end = lesser(block + 4096, length);
        Vec sums[4] = {};
        Int i = block;
        for (; i + 4 * LANES <= end; i += 4 * LANES) {
            UNROLL for (int j = 0; j < 4; j++) sums[j] += term(load(x + i + j * LANES));
        }
        for_vectors(end - i, [&](Int j, Int count) { sums[0] += term(load(x + i + j, count, padding)); });
        total += lane_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    return total;
}

// 2^x for x up to 128, within 2e-7. It is exactly zero from -126.5 down, and keeps NaN.
// Each step is taken for all N vectors before the next, since a CPU overlaps only nearby instructions.
template <int N>
INLINE void exp2_bounded(Vec (&x)[N]) {
    // Adding this leaves round(x) + 127, the exponent field of 2^round(x), in the lowest bits.
    constexpr float ROUNDER = 12582912.0f + 127;
    constexpr float TERMS[] = {0.00132647425f, 0.009671518f, 0.0555073376f, 0.24022242f, 0.693146978f, 1};
    Vec rounded[N], p[N];
    UNROLL for (int i = 0; i < N; i++) x[i] = at_least(x[i], splat(-127));
    UNROLL for (int i = 0; i < N; i++) rounded[i] = x[i] + ROUNDER;
    UNROLL for (int i = 0; i < N; i++) x[i] -= rounded[i] - ROUNDER, p[i] = splat(TERMS[0]);
    UNROLL for (int term = 1; term < 6; term++) {
        UNROLL for (int i = 0; i < N; i++) p[i] = p[i] * x[i] + TERMS[term];
    }
    UNROLL for (int i = 0; i < N; i++) x[i] = p[i] * (Vec)((Bits)rounded[i] << 23);
}

INLINE Vec exp2_bounded(Vec x) {
    Vec one[1] = {x};
    exp2_bounded(one);
    return one[0];
}
