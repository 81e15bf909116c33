// Max pooling and adaptive average pooling, over vectors of channels.
#include "_conv.h"

struct Pooling : Layer {
    Int averages;
};

struct Span {
    Int begin, end;
};

extern "C" bool run(const Pooling* arguments) {
    const Pooling a = *arguments;
    const Image image(a, false);
    // Long runs of channels read fastest, so they are cut only to give every thread a task.
    const Int share = round_up(ceil_div(a.channels, ceil_div(a.threads, a.batch * a.out_height)), 16);
    const Int shares = ceil_div(a.channels, share);
    const Int tasks = a.batch * a.out_height * shares, channels = a.channels;
    auto span = [&](Int at, Int from, Int to) {
        if (a.averages) return Span{at * from / to, ceil_div((at + 1) * from, to)};
        return Span{greater(at * a.stride - a.top, 0), lesser(at * a.stride - a.top + a.tall, from)};
    };
    return image.data && parallel(a.threads, a.batch * a.height * a.width * channels, share, [&](Worker worker) {
        for (Int task = worker.begin(tasks); task < worker.end(tasks); task++) {
            const Int row = task / shares, first = task % shares * share, count = lesser(share, channels - first);
            const float* pixels = image.data + row / a.out_height * a.height * a.width * channels + first;
            const Span ys = span(row % a.out_height, a.height, a.out_height);
            for (Int column = 0; column < a.out_width; column++) {
                const Span xs = span(column, a.width, a.out_width);
                const Int at = (row * a.out_width + column) * channels + first;
                float* out = a.out.draft(at, worker.room);
                // Folding each line on its own keeps long sums accurate.
                auto pool = [&](float start, float divisor, auto join) {
                    for (Int y = ys.begin; y < ys.end; y++) {
                        const float *from = pixels + (y * a.width + xs.begin) * channels, *end = from + (xs.end - xs.begin) * channels;
                        const bool is_first = y == ys.begin, divides = y + 1 == ys.end && divisor != 1;
                        for_vectors(count, [=](Int c, Int n) __attribute__((always_inline)) {
                            Vec line = splat(start);
                            for (const float* pixel = from; pixel < end; pixel += channels) line = join(line, load(pixel + c, n));
                            if (!is_first) line = join(load(out + c, n), line);
                            store(out + c, divides ? line / divisor : line, n);
                        });
                    }
                };
                if (a.averages) pool(0, (ys.end - ys.begin) * (xs.end - xs.begin), [](Vec sum, Vec x) { return sum + x; });
                else pool(-INF, 1, [](Vec most, Vec x) { return x != x ? x : at_least(most, x); });
                a.out.commit(at, count, out);
            }
        }
    });
}
