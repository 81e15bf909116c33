// The matrix product's innermost block, held in registers, and the transposes that feed it.
//
// One operand is packed into panels of up to three vectors. The other is broadcast value by value from where it
// lies, so it needs no packing at all.
#pragma once
#include <initializer_list>
#include <utility>

#include "_simd.h"

// TALL by 3 sums, 3 operands and a broadcast value must fit the vector registers.
#if LANES == 16 || defined(__aarch64__)
constexpr int TALL = 8;
#else
constexpr int TALL = 4;
#endif
constexpr int PANEL = 3 * LANES;

// One step of a product: sums[r][v] += rows[r][at] * line[v].
template <int V>
INLINE void multiply(Vec (&sums)[TALL][V], const float* const (&rows)[TALL], Int at, const float* line) {
    Vec operands[V];
    UNROLL for (int v = 0; v < V; v++) operands[v] = load(line + v * LANES);
#ifdef IS_AVX
    // GCC would otherwise load each operand again for each row, which costs 30%.
    if constexpr (V == 3) asm("" : "+v"(operands[0]), "+v"(operands[1]), "+v"(operands[2]));
    if constexpr (V == 2) asm("" : "+v"(operands[0]), "+v"(operands[1]));
#endif
    UNROLL for (int r = 0; r < TALL; r++) {
        const Vec value = splat(rows[r][at]);
        UNROLL for (int v = 0; v < V; v++) sums[r][v] += value * operands[v];
    }
}

// Calls body(start, vectors) for each panel of `width` columns; `vectors` is a compile-time constant.
template <class Body>
INLINE void for_panels(Int width, Body body) {
    for (Int start = 0, left = ceil_div(width, LANES); left > 0;) {
        // One vector alone has too few sums to hide their latency, so four are split evenly.
        const Int vectors = left == 4 ? 2 : lesser(left, 3);
        if (vectors == 3) body(start, std::integral_constant<int, 3>{});
        else if (vectors == 2) body(start, std::integral_constant<int, 2>{});
        else body(start, std::integral_constant<int, 1>{});
        start += vectors * LANES;
        left -= vectors;
    }
}

template <int... I>
INLINE Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, I...);
#else
    return __builtin_shuffle(a, b, Ints{I...});
#endif
}

// Transposes each 4 by 4 block with shuffles inside 128 bits, which are the cheap ones, then moves whole blocks.
template <int SIZE, int... I>
INLINE void transpose(Vec (&block)[LANES], std::integer_sequence<int, I...> lanes) {
    UNROLL for (int r = 0; r < LANES; r++) {
        if (r & SIZE) continue;
        const Vec a = block[r], b = block[r + SIZE];
        if constexpr (SIZE == 1) {
            block[r] = shuffle<(I / 4 * 4 + I % 4 / 2 + I % 2 * LANES)...>(a, b);
            block[r + 1] = shuffle<(I / 4 * 4 + I % 4 / 2 + I % 2 * LANES + 2)...>(a, b);
        } else {
            block[r] = shuffle<(I & SIZE ? LANES + I - SIZE : I)...>(a, b);
            block[r + SIZE] = shuffle<(I & SIZE ? LANES + I : I + SIZE)...>(a, b);
        }
    }
    if constexpr (SIZE == 2) {
        UNROLL for (int r = 0; r < LANES; r += 4) std::swap(block[r + 1], block[r + 2]);
    }
    if constexpr (2 * SIZE < LANES) transpose<2 * SIZE>(block, lanes);
}

// to[c * stride + r] = rows[r][c], for LANES rows of `length` values.
__attribute__((noinline)) static void transpose_rows(float* to, Int stride, const float* const* rows, Int length) {
    Int c = 0;
    for (; c + LANES <= length; c += LANES) {
        Vec block[LANES];
        UNROLL for (int r = 0; r < LANES; r++) block[r] = load(rows[r] + c);
        transpose<1>(block, std::make_integer_sequence<int, LANES>{});
        UNROLL for (int r = 0; r < LANES; r++) store(to + (c + r) * stride, block[r]);
    }
    for (; c < length; c++) {
        for (int r = 0; r < LANES; r++) to[c * stride + r] = rows[r][c];
    }
}

// to[c * stride + r] = row(r, slot)[c]. `slot` is below LANES, and the rows with different slots are held together.
// The last row is repeated up to a whole vector.
template <class Row>
INLINE void transpose_into(float* to, Int stride, Int count, Int length, Row row) {
    for (Int first = 0; first < count; first += LANES) {
        const float* rows[LANES];
        _Pragma("GCC unroll 1") for (int r = 0; r < LANES; r++) {
            rows[r] = first + r < count ? row(first + r, r) : rows[r ? r - 1 : 0];
        }
        transpose_rows(to + first, stride, rows, length);
    }
}

// sums += factors[r] * rows[r], over r. `sums` is padded to whole vectors. Values `ahead` of the rows are fetched.
INLINE void add_four_rows(float* sums, const float* const (&rows)[4], const float* factors, Int length, Int ahead = 0) {
    const float a = factors[0], b = factors[1], c = factors[2], d = factors[3];
    for_vectors(length, [=, p = rows[0], q = rows[1], r = rows[2], s = rows[3]](Int i, Int n) {
        if (ahead) for (const float* row : {p, q, r, s}) __builtin_prefetch(row + i + ahead);
        const Vec part = a * load(p + i, n) + b * load(q + i, n) + c * load(r + i, n) + d * load(s + i, n);
        store(sums + i, load(sums + i) + part);
    });
}
