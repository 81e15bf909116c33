#pragma once
#include "_simd.h"

// Writes exp(x - most) over a row, and returns its sum.
INLINE float exponentiate(float* out, const float* x, Int length, float most) {
    for_vectors(length, [=](Int i, Int n) { store(out + i, exp2_bounded((load(x + i, n) - most) * LOG2E), n); });
    return row_sum(out, length, 0, [](Vec v) { return v; });
}

// Passes over NaN, which `exponentiate` carries into the sum.
INLINE float row_max(const float* x, Int length) {
    Vec most = splat(-INF);
    for_vectors(length, [&](Int i, Int n) { most = at_least(most, load(x + i, n, -INF)); });
    return lane_max(most);
}
