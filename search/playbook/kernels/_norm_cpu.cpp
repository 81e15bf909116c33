// RMSNorm and LayerNorm, with a residual added first. A row stays in the cache between its passes.
#include "_tensor.h"

struct Arguments {
    Int threads;
    Rows out, summed, x, residual;
    Sizes sizes;
    Tensor weight, bias;
    Int centre;
    double eps, offset;
};

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const Int width = a.sizes.width;
    return parallel(a.threads, a.sizes.rows * width, 4 * width, [&a, width](Worker worker) {
        float *room = worker.take(width), *residual_room = worker.take(width);
        const float* weight = a.weight ? a.weight.read(0, width, worker.take(width)) : nullptr;
        const float* bias = a.bias ? a.bias.read(0, width, worker.take(width)) : nullptr;
        const float eps = a.eps, offset = a.offset, share = 1.0f / width;
        for_rows(worker, a.sizes, [&](Index row) {
            const float* x = a.x.read(a.x.at(row), width, room);
            if (a.residual) {
                const float* residual = a.residual.read(a.residual.at(row), width, residual_room);
                // Passing through a result rounds the sum to its dtype, as eager code does.
                const Rows& home = a.summed ? a.summed : a.out;
                float* sum = home.draft(home.at(row), room);
                for_vectors(width, [=](Int i, Int n) { store(sum + i, load(x + i, n) + load(residual + i, n), n); });
                home.commit(home.at(row), width, sum);
                x = home.read(home.at(row), width, room);
            }
            const float mean = a.centre ? row_sum(x, width, 0, [](Vec v) { return v; }) / width : 0;
            const float squares = row_sum(x, width, mean, [=](Vec v) { return (v - mean) * (v - mean); });
            const float scale = 1 / __builtin_sqrtf(squares * share + eps);
            float* out = a.out.draft(a.out.at(row), room);
            for_vectors(width, [=](Int i, Int n) {
                Vec y = (load(x + i, n) - mean) * scale;
                if (weight) y *= load(weight + i, n) + offset;
                store(out + i, bias ? y + load(bias + i, n) : y, n);
            });
            a.out.commit(a.out.at(row), width, out);
        });
    });
}
