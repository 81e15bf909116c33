// activation(gate) * up, in one pass.
#include "_activations.h"
#include "_tensor.h"

struct Arguments {
    Int threads;
    Rows out, gate, up;
    Sizes sizes;
    Activation activation;
};

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const Int width = a.sizes.width;
    return parallel(a.threads, a.sizes.rows * width, 2 * width, [&a, width](Worker worker) {
        float *room = worker.take(width), *up_room = worker.take(width);
        for_rows(worker, a.sizes, [&](Index row) {
            float* out = a.out.draft(a.out.at(row), room);
            const float* gate = a.gate.read(a.gate.at(row), width, room);
            activate(a.activation, out, gate, a.up.read(a.up.at(row), width, up_room), width);
            a.out.commit(a.out.at(row), width, out);
        });
    });
}
