// RMSNorm times an activated gate. A row stays in the cache between its passes.
#include "_activations.h"
#include "_tensor.h"

struct Arguments {
    Int threads;
    Rows out, x, gate;
    Sizes sizes;
    Tensor weight;
    double eps, offset;
    Activation activation;
};

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const Int width = a.sizes.width;
    return parallel(a.threads, a.sizes.rows * width, 3 * width, [&a, width](Worker worker) {
        float *normed = worker.take(width), *room = worker.take(width), *scales = worker.take(width);
        const float* weight = a.weight ? a.weight.read(0, width, scales) : nullptr;
        for (Int i = 0; i < width; i++) scales[i] = weight ? weight[i] + (float)a.offset : 1;
        for_rows(worker, a.sizes, [&](Index row) {
            const float* x = a.x.read(a.x.at(row), width, normed);
            const float scale = 1 / __builtin_sqrtf(row_sum(x, width, 0, [](Vec v) { return v * v; }) / width + a.eps);
            for_vectors(width, [=](Int i, Int n) { store(normed + i, load(x + i, n) * scale * load(scales + i, n)); });
            float* out = a.out.draft(a.out.at(row), room);
            activate(a.activation, out, a.gate.read(a.gate.at(row), width, room), normed, width);
            a.out.commit(a.out.at(row), width, out);
        });
    });
}
