// LayerNorm without weights, for kernels that make the row themselves.
#pragma once
#include "_simd.h"

// `out` may be `row`.
static void standardize(float* out, const float* row, Int length, float eps) {
    const float first = row[0], mean = first + row_sum(row, length, first, [=](Vec v) { return v - first; }) / length;
    const float squares = row_sum(row, length, mean, [=](Vec v) { return (v - mean) * (v - mean); });
    const float scale = 1 / __builtin_sqrtf(squares / length + eps);
    for_vectors(length, [=](Int i, Int n) { store(out + i, (load(row + i, n) - mean) * scale, n); });
}
