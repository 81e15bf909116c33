// Cross entropy. A row is taken in blocks that stay in the first-level cache between their two passes.
#include "_softmax.h"
#include "_tensor.h"

struct Arguments {
    Int threads;
    const Int* targets;
    Tensor losses, total, logits;
    Int stride, rows, width, ignored, mean;
};

constexpr Int BLOCK = 2048;

static float loss_of(const Arguments& a, Int row, float* room) {
    const Int target = a.targets[row];
    if (target == a.ignored) return 0;
    if (target < 0 || target >= a.width) return __builtin_nanf("");
    float most = -__FLT_MAX__;  // With -inf, a first block of masked logits would give NaN.
    double total = 0;
    for (Int start = 0; start < a.width; start += BLOCK) {
        const Int count = lesser(BLOCK, a.width - start);
        const float* logits = a.logits.read(row * a.stride + start, count, room);
        const float own = row_max(logits, count);
        if (own > most) total *= __builtin_exp((double)most - own), most = own;
        total += exponentiate(room, logits, count, most);
    }
    return most - *a.logits.read(row * a.stride + target, 1, room) + __builtin_log(total);
}

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const bool done = parallel(a.threads, a.rows * a.width, BLOCK, [&](Worker worker) {
        for (Int row = worker.begin(a.rows); row < worker.end(a.rows); row++) {
            const float loss = loss_of(a, row, worker.room);
            a.losses.commit(row, 1, &loss);
        }
    });
    if (!done || !a.total) return done;
    double sum = 0, count = 0;
    for (Int row = 0; row < a.rows; row++) sum += ((float*)a.losses.data)[row], count += a.targets[row] != a.ignored;
    const float result = a.mean ? sum / count : sum;
    a.total.commit(0, 1, &result);
    return true;
}
