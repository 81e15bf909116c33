// The gated delta rule, token by token. Columns of the state are independent, so a strip of them stays in the cache.
#include "_tensor.h"

struct Arguments {
    Int threads;
    Rows query, key, value, decay, beta;
    Tensor first, out, last;
    Int batch, length, heads, sharing, depth, width;
    double scale;
    Int normalize;
    double eps;
    Int by_channel;
};

constexpr int VECTORS = 2;
constexpr Int STRIP = VECTORS * LANES, TOKENS = 16;

struct Run {
    float *queries, *keys, *decays, *decayed_keys, *values, *strengths;
    Int tokens, stride;
};

// Turns a strip of the run's values into results. The pass that updates the state also asks it about the next key.
static void walk(const Run& run, float* values, float* state, Int depth) {
    Vec known[VECTORS] = {};
    for (Int i = 0; i < depth; i++) {
        UNROLL for (int v = 0; v < VECTORS; v++) known[v] += run.decayed_keys[i] * load(state + i * STRIP + v * LANES);
    }
    for (Int t = 0; t < run.tokens; t++, values += run.stride) {
        const float *query = run.queries + t * depth, *key = run.keys + t * depth, *decay = run.decays + t * depth;
        const float* next = run.decayed_keys + lesser(t + 1, run.tokens - 1) * depth;
        Vec delta[VECTORS], result[VECTORS] = {};
        UNROLL for (int v = 0; v < VECTORS; v++) {
            delta[v] = (load(values + v * LANES) - known[v]) * run.strengths[t];
            known[v] = Vec{};
        }
        _Pragma("GCC unroll 4") for (Int i = 0; i < depth; i++) {
            const Vec k = splat(key[i]), q = splat(query[i]), n = splat(next[i]), kept = splat(decay[i]);
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const Vec s = load(state + i * STRIP + v * LANES) * kept + k * delta[v];
                store(state + i * STRIP + v * LANES, s);
                result[v] += q * s;
                known[v] += n * s;
            }
        }
        UNROLL for (int v = 0; v < VECTORS; v++) store(values + v * LANES, result[v]);
    }
}

static void read_head(const Arguments& a, float* to, const Rows& from, Index index, float scale) {
    const float* x = from.read(from.at(index), a.depth, to);
    if (a.normalize) scale /= __builtin_sqrtf(row_sum(x, a.depth, 0, [](Vec v) { return v * v; }) + (float)a.eps);
    for_vectors(a.depth, [=](Int i, Int n) { store(to + i, load(x + i, n) * scale, n); });
}

static void read_decay(const Arguments& a, const Run& run, Int t, Index index) {
    float *to = run.decays + t * a.depth, *decayed = run.decayed_keys + t * a.depth;
    const float *from = a.decay.read(a.decay.at(index), a.by_channel ? a.depth : 1, to), *key = run.keys + t * a.depth;
    const Vec shared = splat(__builtin_expf(*from));
    for_vectors(a.depth, [&](Int i, Int n) {
        const Vec kept = a.by_channel ? exp2_bounded(at_most(load(from + i, n) * LOG2E, splat(128))) : shared;
        store(to + i, kept, n);
        store(decayed + i, kept * load(key + i, n), n);
    });
}

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const Int depth = a.depth, width = a.width, lines = a.batch * a.heads, strips = ceil_div(width, STRIP);
    const Int parts = lesser(strips, ceil_div(a.threads, lines)), stride = ceil_div(strips, parts) * STRIP;
    const Int floats = depth * stride + TOKENS * (4 * depth + stride + 1);
    return parallel(a.threads, lines * a.length * depth * width, floats, [&](Worker worker) {
        float* state = worker.take(depth * stride);
        Run run = {worker.take(TOKENS * depth), worker.take(TOKENS * depth), worker.take(TOKENS * depth),
                   worker.take(TOKENS * depth), worker.take(TOKENS * stride), worker.take(TOKENS), 0, stride};
        for (Int task = worker.begin(lines * parts); task < worker.end(lines * parts); task++) {
            const Int line = task / parts, row = line / a.heads, head = line % a.heads;
            const Int start = task % parts * stride, count = lesser(stride, width - start);
            if (count <= 0) continue;
            auto each_of_state = [&](auto body) {
                for (Int i = 0; i < depth; i++) {
                    for (Int c = 0; c < count; c += STRIP) {
                        const Int at = (line * depth + i) * width + start + c;
                        body(state + c * depth + i * STRIP, at, lesser(STRIP, count - c));
                    }
                }
            };
            memset(state, 0, depth * stride * sizeof(float));
            memset(run.values, 0, TOKENS * stride * sizeof(float));
            if (a.first) {
                each_of_state([&](float* s, Int at, Int n) { memmove(s, a.first.read(at, n, s), n * sizeof(float)); });
            }
            for (Int token = 0; token < a.length; token += TOKENS) {
                run.tokens = lesser(TOKENS, a.length - token);
                for (Int t = 0; t < run.tokens; t++) {
                    const Index own = {row, token + t, head}, shared = {row, token + t, head / a.sharing};
                    read_head(a, run.queries + t * depth, a.query, shared, a.scale);
                    read_head(a, run.keys + t * depth, a.key, shared, 1);
                    float* values = run.values + t * stride;
                    memmove(values, a.value.read(a.value.at(own) + start, count, values), count * sizeof(float));
                    read_decay(a, run, t, own);
                    run.strengths[t] = *a.beta.read(a.beta.at(own), 1, run.strengths + t);
                }
                for (Int c = 0; c < count; c += STRIP) walk(run, run.values + c, state + c * depth, depth);
                for (Int t = 0; t < run.tokens; t++) {
                    const Int at = ((row * a.length + token + t) * a.heads + head) * width + start;
                    a.out.commit(at, count, run.values + t * stride);
                }
            }
            each_of_state([&](float* s, Int at, Int n) { a.last.commit(at, n, s); });
        }
    });
}
