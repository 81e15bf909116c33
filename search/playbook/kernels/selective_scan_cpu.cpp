// The selective scan. Vectors run across channels, so tokens follow one another with no shuffles.
#include "_activations.h"
#include "_sequence.h"

struct Arguments {
    Int threads;
    Sequence out, x, step, gate, b, c;
    Tensor a, skip, bias, first, last;
    Int batch, length, channels, size, softplus;
};

constexpr int GROUP = 4;
constexpr Int WIDE = 64, TOKENS = 64;

// log(1 + e) is 2 atanh(e / (2 + e)), whose series keeps every digit of a small e.
INLINE Vec softplus(Vec x) {
    const Vec e = exp2_bounded((Vec)((Bits)x | 0x80000000) * LOG2E), z = e / (2 + e);
    Vec series = splat(2.0f / 13);
    UNROLL for (int odd = 11; odd > 0; odd -= 2) series = series * (z * z) + 2.0f / odd;
    return at_least(x, Vec{}) + z * series;
}

// One token of GROUP vectors of channels. Adds c . h to y.
INLINE void advance(float* y, float* states, const float* rates, const float* steps, const float* inputs,
                    const float* b, const float* c, Int size) {
    for (Int n = 0; n < size; n++, states += WIDE, rates += WIDE) {
        Vec decay[GROUP];
        UNROLL for (int v = 0; v < GROUP; v++) {
            decay[v] = at_most(load(steps + v * LANES) * load(rates + v * LANES), splat(128));
        }
        exp2_bounded(decay);
        UNROLL for (int v = 0; v < GROUP; v++) {
            const Vec state = decay[v] * load(states + v * LANES) + b[n] * load(inputs + v * LANES);
            store(states + v * LANES, state);
            store(y + v * LANES, load(y + v * LANES) + c[n] * state);
        }
    }
}

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const Int size = a.size, padded = round_up(size, LANES), blocks = ceil_div(a.channels, WIDE);
    const Int room_size = greater(LANES * TOKENS, size);
    const Int floats = (2 * size + 3 * TOKENS + 3) * WIDE + 2 * TOKENS * padded + room_size;
    return parallel(a.threads, a.batch * a.length * a.channels * size, floats, [&](Worker worker) {
        float *rates = worker.take(size * WIDE), *states = worker.take(size * WIDE), *room = worker.take(room_size);
        float *x = worker.take(TOKENS * WIDE), *steps = worker.take(TOKENS * WIDE), *gates = worker.take(TOKENS * WIDE);
        float *b = worker.take(TOKENS * padded), *c = worker.take(TOKENS * padded);
        float *skip = worker.take(WIDE), *bias = worker.take(WIDE), *y = worker.take(WIDE);
        memset(x, 0, TOKENS * WIDE * sizeof(float));
        memset(steps, 0, TOKENS * WIDE * sizeof(float));
        for (Int task = worker.begin(a.batch * blocks); task < worker.end(a.batch * blocks); task++) {
            const Int row = task / blocks, start = task % blocks * WIDE, count = lesser(WIDE, a.channels - start);
            read_columns(rates, WIDE, a.a, start, count, size, room);
            read_columns(states, WIDE, a.first, row * a.channels + start, count, size, room);
            read_columns(skip, WIDE, a.skip, start, count, 1, room);
            read_columns(bias, WIDE, a.bias, start, count, 1, room);
            for (Int i = 0; i < size * WIDE; i++) rates[i] *= LOG2E;
            for (Int token = 0; token < a.length; token += TOKENS) {
                const Int tokens = lesser(TOKENS, a.length - token);
                const Window own = {row, token, tokens, start, count}, shared = {row, token, tokens, 0, size};
                a.x.tile(x, WIDE, own, room);
                a.step.tile(steps, WIDE, own, room);
                if (a.gate) a.gate.tile(gates, WIDE, own, room);
                a.b.tile(b, padded, shared, room);
                a.c.tile(c, padded, shared, room);
                for (Int t = 0; t < tokens; t++) {
                    float *step = steps + t * WIDE, *input = x + t * WIDE, *b_t = b + t * padded, *c_t = c + t * padded;
                    for (Int i = 0; i < round_up(count, LANES); i += LANES) {
                        const Vec biased = load(step + i) + load(bias + i);
                        store(step + i, a.softplus ? softplus(biased) : biased);
                        store(y + i, load(input + i) * load(skip + i));
                        store(input + i, load(input + i) * load(step + i));
                    }
                    for (Int i = 0; i < count; i += GROUP * LANES) {
                        advance(y + i, states + i, rates + i, step + i, input + i, b_t, c_t, size);
                    }
                    if (a.gate) activate(SILU, y, gates + t * WIDE, y, count);
                    a.out.commit(a.out.at(row, token + t, start), count, y);
                }
            }
            float* last = (float*)a.last.data + (row * a.channels + start) * size;
            for (Int i = 0; i < count * size; i++) last[i] = states[i % size * WIDE + i / size];
        }
    });
}
