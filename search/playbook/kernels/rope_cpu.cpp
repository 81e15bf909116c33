// Rotary position embedding, after an optional RMSNorm of each head, in one pass.
#include "_tensor.h"

struct Arguments {
    Int threads;
    Rows out, x, cos, sin;
    Sizes sizes;
    Tensor weight;
    Int pairs, interleaved, repeat, norm;
    double eps, offset;
};

// The second of pair i is at i + pairs in x, and at i + second in the tables.
INLINE void rotate_halves(float* out, const float* x, const float* cos, const float* sin, Int pairs, Int second) {
    for_vectors(pairs, [=](Int i, Int n) {
        const Vec a = load(x + i, n), b = load(x + pairs + i, n);
        store(out + i, a * load(cos + i, n) - b * load(sin + i, n), n);
        store(out + pairs + i, b * load(cos + second + i, n) + a * load(sin + second + i, n), n);
    });
}

// The tables hold STEP entries for each pair.
template <int STEP>
INLINE void rotate_neighbours(float* __restrict out, const float* x, const float* cos, const float* sin, Int pairs) {
    for (Int i = 0; i < pairs; i++) {
        const float a = x[2 * i], b = x[2 * i + 1];
        out[2 * i] = a * cos[STEP * i] - b * sin[STEP * i];
        out[2 * i + 1] = b * cos[STEP * i + STEP - 1] + a * sin[STEP * i + STEP - 1];
    }
}

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const Int width = a.sizes.width;
    return parallel(a.threads, a.sizes.rows * width, 5 * width, [&a, width](Worker worker) {
        float *room = worker.take(width), *out_room = worker.take(width);
        float *cos_room = worker.take(width), *sin_room = worker.take(width);
        const float* weight = a.weight ? a.weight.read(0, width, worker.take(width)) : nullptr;
        const Int pairs = a.pairs, entries = a.repeat ? pairs : 2 * pairs;
        const float eps = a.eps, offset = a.offset;
        for_rows(worker, a.sizes, [&](Index row) {
            const float* x = a.x.read(a.x.at(row), width, room);
            if (a.norm) {
                const float squares = row_sum(x, width, 0, [](Vec v) { return v * v; });
                const float scale = 1 / __builtin_sqrtf(squares / width + eps);
                for_vectors(width, [=](Int i, Int n) {
                    const Vec y = load(x + i, n) * scale;
                    store(room + i, weight ? y * (load(weight + i, n) + offset) : y, n);
                });
                x = room;
            }
            const float* cos = a.cos.read(a.cos.at(row), entries, cos_room);
            const float* sin = a.sin.read(a.sin.at(row), entries, sin_room);
            float* out = a.out.draft(a.out.at(row), out_room);
            if (!a.interleaved) rotate_halves(out, x, cos, sin, pairs, entries - pairs);
            else if (a.repeat) rotate_neighbours<1>(out, x, cos, sin, pairs);
            else rotate_neighbours<2>(out, x, cos, sin, pairs);
            if (width > 2 * pairs) memcpy(out + 2 * pairs, x + 2 * pairs, (width - 2 * pairs) * sizeof(float));
            a.out.commit(a.out.at(row), width, out);
        });
    });
}
