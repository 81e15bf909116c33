// Max pooling and adaptive average pooling, over vectors of channels.
#include "_conv.h"

struct Pooling : Layer {
    Int averages;
};

struct Span {
    Int begin, end;
};

// Enough channels to a task that it reads whole cache lines, and few enough that one image makes several tasks.
constexpr Int SHARE = 64;

extern "C" bool run(const Pooling* arguments) {
    const Pooling a = *arguments;
    const Image image(a, false);
    const Int share = a.averages ? SHARE : a.channels, shares = ceil_div(a.channels, share);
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
                    for_vectors(count, [&](Int c, Int n) __attribute__((always_inline)) {
                        Vec all = splat(start);
                        for (Int y = ys.begin; y < ys.end; y++) {
                            Vec line = splat(start);
                            for (Int x = xs.begin; x < xs.end; x++) line = join(line, load(pixels + (y * a.width + x) * channels + c, n));
                            all = join(all, line);
                        }
                        store(out + c, divisor == 1 ? all : all / divisor, n);
                    });
                };
                if (a.averages) pool(0, (ys.end - ys.begin) * (xs.end - xs.begin), [](Vec sum, Vec x) { return sum + x; });
                else pool(-INF, 1, [](Vec most, Vec x) { return x != x ? x : at_least(most, x); });
                a.out.commit(at, count, out);
            }
        }
    });
}
