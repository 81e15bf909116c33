// The largest few of a softmax, by insertion into a short sorted list.
#include "_softmax.h"
#include "_tensor.h"

struct Arguments {
    Int threads;
    Tensor shares;
    Int* indices;
    Tensor logits;
    Int rows, count, width, normalize;
};

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const Int count = a.count, width = a.width;
    return parallel(a.threads, a.rows * width, 2 * width + count, [&](Worker worker) {
        float *room = worker.take(width), *powers = worker.take(width), *shares = worker.take(count);
        for (Int row = worker.begin(a.rows); row < worker.end(a.rows); row++) {
            const float* logits = a.logits.read(row * width, width, room);
            Int* best = a.indices + row * count;
            for (Int column = 0; column < width; column++) {
                Int place = lesser(column, count);
                for (; place > 0 && logits[column] > logits[best[place - 1]]; place--) {
                    if (place < count) best[place] = best[place - 1];
                }
                if (place < count) best[place] = column;
            }
            const float total = exponentiate(powers, logits, width, row_max(logits, width));
            float chosen = 0 * total;  // A NaN anywhere in the row reaches every share.
            for (Int i = 0; i < count; i++) chosen += powers[best[i]];
            for (Int i = 0; i < count; i++) shares[i] = powers[best[i]] / (a.normalize ? chosen : total);
            a.shares.commit(row * count, count, shares);
        }
    });
}
