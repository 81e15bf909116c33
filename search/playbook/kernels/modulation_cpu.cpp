// activation(norm(x + gate * branch) * (offset + factor) + addend), a row at a time.
#include "_activations.h"
#include "_standardize.h"
#include "_tensor.h"

struct Arguments {
    Int threads;
    Rows out, summed, x, factor, addend, branch, gate;
    Sizes sizes;
    double offset;
    Int normalizes;
    double eps;
    Activation activation;
};

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const Int width = a.sizes.width;
    const float offset = a.offset;
    return parallel(a.threads, a.sizes.rows * width, 4 * width, [&a, width, offset](Worker worker) {
        float *room = worker.take(width), *sum_room = worker.take(width);
        float *first = worker.take(width), *second = worker.take(width);
        for_rows(worker, a.sizes, [&](Index row) {
            auto read = [=](const Rows& rows, float* to) { return rows ? rows.read(rows.at(row), width, to) : nullptr; };
            const float* x = read(a.x, room);
            if (a.branch) {
                const float *branch = read(a.branch, first), *gate = read(a.gate, second);
                float* sum = a.summed.draft(a.summed.at(row), sum_room);
                for_vectors(width, [=](Int i, Int n) { store(sum + i, load(x + i, n) + load(gate + i, n) * load(branch + i, n), n); });
                a.summed.commit(a.summed.at(row), width, x = sum);
            }
            if (a.normalizes) standardize(room, x, width, a.eps), x = room;
            const float *factor = read(a.factor, first), *addend = read(a.addend, second);
            float* out = a.out.draft(a.out.at(row), room);
            for_vectors(width, [=](Int i, Int n) {
                const Vec y = load(x + i, n) * (offset + load(factor + i, n));
                store(out + i, addend ? y + load(addend + i, n) : y, n);
            });
            if (a.activation != IDENTITY) activate(a.activation, out, out, nullptr, width);
            a.out.commit(a.out.at(row), width, out);
        });
    });
}
