// Softmax over the last dimension. A row stays in the cache between its passes.
#include "_softmax.h"
#include "_tensor.h"

struct Arguments {
    Int threads;
    Rows out, x;
    Sizes sizes;
};

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const Int width = a.sizes.width;
    return parallel(a.threads, a.sizes.rows * width, a.x.dtype == FLOAT32 ? 0 : width, [&a, width](Worker worker) {
        for_rows(worker, a.sizes, [&](Index row) {
            const float* x = a.x.read(a.x.at(row), width, worker.room);
            float* out = a.out.draft(a.out.at(row), worker.room);
            const float scale = 1 / exponentiate(out, x, width, row_max(x, width));
            for_vectors(width, [=](Int i, Int n) { store(out + i, load(out + i, n) * scale, n); });
            a.out.commit(a.out.at(row), width, out);
        });
    });
}
