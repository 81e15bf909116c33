// A causal depthwise convolution and its activation. Vectors run along whichever dimension the result is dense in.
#include "_activations.h"
#include "_sequence.h"

struct Arguments {
    Int threads;
    Sequence out, x;
    Tensor weight, bias;
    Int batch, length, channels, taps;
    Activation activation;
};

constexpr Int WIDE = 256, TOKENS = 32;

static bool along_tokens(const Arguments& a) {
    const Int length = a.length, taps = a.taps, lines = a.batch * a.channels;
    return parallel(a.threads, lines * length, 2 * (length + taps) + LANES, [&](Worker worker) {
        float *padded = worker.take(taps + length), *room = worker.take(length), *weight_room = worker.take(taps + 1);
        memset(padded, 0, taps * sizeof(float));
        for (Int line = worker.begin(lines); line < worker.end(lines); line++) {
            const Int row = line / a.channels, channel = line % a.channels, at = a.out.at(row, 0, channel);
            memcpy(padded + taps - 1, a.x.read(a.x.at(row, 0, channel), length, room), length * sizeof(float));
            const float* weight = a.weight.read(channel * taps, taps, weight_room);
            const float bias = a.bias ? *a.bias.read(channel, 1, weight_room + taps) : 0;
            float* out = a.out.draft(at, room);
            for_vectors(length, [=](Int i, Int n) {
                Vec sum = splat(bias);
                for (Int k = 0; k < taps; k++) sum += weight[k] * load(padded + i + k, n);
                store(out + i, sum, n);
            });
            activate(a.activation, out, out, nullptr, length);
            a.out.commit(at, length, out);
        }
    });
}

static bool along_channels(const Arguments& a) {
    const Int taps = a.taps, span = TOKENS + taps - 1;
    const Int across = ceil_div(a.channels, WIDE), down = ceil_div(a.length, TOKENS), tasks = across * a.batch * down;
    const Int floats = (span + taps + 2) * WIDE + LANES * span;
    return parallel(a.threads, a.batch * a.length * a.channels, floats, [&](Worker worker) {
        float *x = worker.take(span * WIDE), *weight = worker.take(taps * WIDE), *bias = worker.take(WIDE);
        float *sums = worker.take(WIDE), *room = worker.take(LANES * span);
        for (Int task = worker.begin(tasks), held = -1; task < worker.end(tasks); task++) {
            const Int start = task / (a.batch * down) * WIDE, count = lesser(WIDE, a.channels - start);
            const Int row = task / down % a.batch, token = task % down * TOKENS;
            const Int tokens = lesser(TOKENS, a.length - token), earlier = lesser(taps - 1, token);
            if (held != start) {
                read_columns(weight, WIDE, a.weight, held = start, count, taps, room);
                read_columns(bias, WIDE, a.bias, start, count, 1, room);
            }
            const Int padding = (taps - 1 - earlier) * WIDE;
            memset(x, 0, padding * sizeof(float));
            a.x.tile(x + padding, WIDE, {row, token - earlier, earlier + tokens, start, count}, room);
            for (Int t = 0; t < tokens; t++) {
                for (Int i = 0; i < count; i += LANES) {
                    Vec sum = load(bias + i);
                    for (Int k = 0; k < taps; k++) sum += load(weight + k * WIDE + i) * load(x + (t + k) * WIDE + i);
                    store(sums + i, sum);
                }
                const Int at = a.out.at(row, token + t, start);
                float* out = a.out.draft(at, sums);
                activate(a.activation, out, sums, nullptr, count);
                a.out.commit(at, count, out);
            }
        }
    });
}

extern "C" bool run(const Arguments* arguments) {
    return arguments->out.channel_stride == 1 ? along_channels(*arguments) : along_tokens(*arguments);
}
