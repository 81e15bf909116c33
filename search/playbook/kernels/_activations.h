// The activations, in the order of ACTIVATIONS in _launch.py.
#pragma once
#include "_simd.h"

enum Activation : Int { IDENTITY, RELU, RELU2, SIGMOID, SILU, GELU, GELU_TANH, QUICK_GELU };

// 1 + exp(-slope * x), which overflows to infinity and never to NaN.
INLINE Vec logistic_divisor(Vec x, float slope) { return 1 + exp2_bounded(at_most(x * (-slope * LOG2E), splat(128))); }

// The normal distribution function. The polynomial fits log2 of its lower tail, so that nothing cancels there.
INLINE Vec normal_cdf(Vec x) {
    const Vec a = at_most((Vec)((Bits)x & 0x7fffffff), splat(12));
    Vec p = ((-1.43948311e-06f * a + 2.34663223e-05f) * a - 0.000115071321f) * a - 0.000295858002f;
    p = (((p * a + 0.00725105589f) * a - 0.0526095094f) * a - 0.459177337f) * a - 1.15110789f;
    const Vec tail = exp2_bounded(p * a - 1);
    return x < 0 ? tail : 1 - tail;
}

// out = activation(x) * factor over a row. `factor` may be null, and `out` may be `x`.
__attribute__((noinline)) static void activate(Activation kind, float* out, const float* x, const float* factor,
                                               Int length) {
    auto apply = [=](auto function) {
        for_vectors(length, [=](Int i, Int count) __attribute__((always_inline)) {
            const Vec y = function(load(x + i, count));
            store(out + i, factor ? y * load(factor + i, count) : y, count);
        });
    };
    switch (kind) {
        case IDENTITY: return apply([](Vec x) { return x; });
        case RELU: return apply([](Vec x) { return at_least(x, Vec{}); });
        case RELU2: return apply([](Vec x) { return at_least(x, Vec{}) * at_least(x, Vec{}); });
        case SIGMOID: return apply([](Vec x) { return 1 / logistic_divisor(x, 1); });
        case SILU: return apply([](Vec x) { return x / logistic_divisor(x, 1); });
        case GELU: return apply([](Vec x) { return x * normal_cdf(x); });
        case GELU_TANH: return apply([](Vec x) { return x / logistic_divisor(x + 0.044715f * x * x * x, 1.59576912f); });
        case QUICK_GELU: return apply([](Vec x) { return x / logistic_divisor(x, 1.702f); });
    }
}
