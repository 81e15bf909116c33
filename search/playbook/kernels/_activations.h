// The activations, in the order of ACTIVATIONS in _launch.py.
#pragma once
#include "_simd.h"

enum Activation : Int {
    IDENTITY, RELU, RELU2, SIGMOID, SILU, GELU, GELU_TANH, QUICK_GELU,
    RELU6, HARDSIGMOID, HARDSWISH, MISH, LEAKY_RELU, LEAKY_RELU_TENTH, LEAKY_RELU_FIFTH,
};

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

INLINE Vec relu6(Vec x) { return at_most(at_least(x, Vec{}), splat(6)); }

// tanh(softplus(x)), as a quotient in which nothing cancels.
INLINE Vec mish_gate(Vec x) {
    const Vec power = exp2_bounded(at_most(x, splat(20)) * LOG2E), top = power * (power + 2);
    return top / (top + 2);
}

// Calls apply(function), so that a loop is compiled once for each activation.
template <class Apply>
INLINE void with_activation(Activation kind, Apply apply) {
    const float slope = kind == LEAKY_RELU ? 0.01f : kind == LEAKY_RELU_TENTH ? 0.1f : 0.2f;
    switch (kind) {
        case IDENTITY: return apply([](Vec x) { return x; });
        case RELU: return apply([](Vec x) { return at_least(x, Vec{}); });
        case RELU2: return apply([](Vec x) { return at_least(x, Vec{}) * at_least(x, Vec{}); });
        case SIGMOID: return apply([](Vec x) { return 1 / logistic_divisor(x, 1); });
        case SILU: return apply([](Vec x) { return x / logistic_divisor(x, 1); });
        case GELU: return apply([](Vec x) { return x * normal_cdf(x); });
        case GELU_TANH:
            return apply([](Vec x) { return x / logistic_divisor(x + 0.044715f * x * x * x, 1.59576912f); });
        case QUICK_GELU: return apply([](Vec x) { return x / logistic_divisor(x, 1.702f); });
        case RELU6: return apply([](Vec x) { return relu6(x); });
        case HARDSIGMOID: return apply([](Vec x) { return relu6(x + 3) * (1.0f / 6); });
        case HARDSWISH: return apply([](Vec x) { return x * (relu6(x + 3) * (1.0f / 6)); });
        case MISH: return apply([](Vec x) { return x * mish_gate(x); });
        case LEAKY_RELU:
        case LEAKY_RELU_TENTH:
        case LEAKY_RELU_FIFTH: return apply([slope](Vec x) { return x < 0 ? x * slope : x; });
    }
}

// out = activation(x) * factor over a row. `factor` may be null, and `out` may be `x`.
__attribute__((noinline, unused)) static void activate(Activation kind, float* out, const float* x, const float* factor,
                                                       Int length) {
    with_activation(kind, [=](auto function) {
        for_vectors(length, [=](Int i, Int count) __attribute__((always_inline)) {
            const Vec y = function(load(x + i, count));
            store(out + i, factor ? y * load(factor + i, count) : y, count);
        });
    });
}
