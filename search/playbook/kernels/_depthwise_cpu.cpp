// A depthwise convolution over vectors of channels. Neighbouring results share the pixels that they load.
#include "_conv.h"
#include "_standardize.h"

// COUNT results in a row, for all channels. Each of the `lines` of `pixels` holds what WIDE taps read for them.
template <int COUNT, int WIDE, int STRIDE>
__attribute__((noinline)) static void convolve(float* to, Int padded, const float* const* pixels, Int lines,
                                               const float* weights, Int channels) {
    constexpr int SPAN = (COUNT - 1) * STRIDE + WIDE;
    for (Int start = 0; start < channels; start += LANES) {
        const Int c = greater(0, lesser(start, channels - LANES));  // The last vector overlaps the one before.
        Vec sums[COUNT] = {};
        _Pragma("GCC unroll 1") for (Int line = 0; line < lines; line++) {
            Vec taps[WIDE];
            UNROLL for (int t = 0; t < WIDE; t++) taps[t] = load(weights + (line * WIDE + t) * padded + c);
            _Pragma("GCC unroll 32") for (int i = 0; i < SPAN; i++) {
                const Vec x = load(pixels[line * SPAN + i] + c);
                UNROLL for (int t = 0; t < WIDE; t++) {
                    if (i >= t && (i - t) % STRIDE == 0 && (i - t) / STRIDE < COUNT) sums[(i - t) / STRIDE] += x * taps[t];
                }
            }
        }
        UNROLL for (int i = 0; i < COUNT; i++) store(to + i * padded + c, sums[i]);
    }
}

// Null if there is no form for this window, which then takes a line for each tap.
template <int COUNT>
static auto special(const Arguments& a) -> decltype(&convolve<COUNT, 1, 1>) {
    if (a.dilation > 1 || a.stride > 2) return nullptr;
    if (a.wide == 3) return a.stride == 1 ? convolve<COUNT, 3, 1> : convolve<COUNT, 3, 2>;
    if (a.wide == 5) return a.stride == 1 ? convolve<COUNT, 5, 1> : convolve<COUNT, 5, 2>;
    return a.wide == 7 && a.stride == 1 ? convolve<COUNT, 7, 1> : nullptr;
}

struct Depthwise : Arguments {
    Int normalizes;
};

extern "C" bool run(const Depthwise* arguments) {
    Depthwise a = *arguments;
    const Tensor inner_bias = a.epilogue.bias;
    if (a.normalizes) a.epilogue.bias = {};
    const Image image(a, false, a.channels < LANES);
    if (!image.data) return false;
    const Int channels = a.channels, padded = round_up(channels, 16) | 16, taps = a.tall * a.wide;
    const Int count = ceil_div(a.out_width, 7) == ceil_div(a.out_width, 8) || a.out_width % 7 == 0 ? 7 : 8;
    const auto shared = count == 7 ? special<7>(a) : special<8>(a);
    const auto kernel = shared ? shared : count == 7 ? convolve<7, 1, 1> : convolve<8, 1, 1>;
    const Int lines = shared ? a.tall : taps, span = shared ? (count - 1) * a.stride + a.wide : count;
    const Int rows = a.batch * a.out_height, floats = (taps + count + 1) * padded + LANES * taps + 2 * lines * span;
    return parallel(a.threads, rows * a.out_width * channels, floats + Finisher::room(a), [&](Worker worker) {
        const Finisher finish(a, worker);
        float *weights = worker.take(taps * padded), *sums = worker.take(count * padded);
        float *bias = worker.take(padded), *room = worker.take(LANES * taps);
        const float** pixels = (const float**)worker.take(2 * lines * span);
        read_vector(bias, inner_bias, channels, 0);
        transpose_into(weights, padded, channels, taps, [&](Int c, Int slot) { return a.weight.read(c * taps, taps, room + slot * taps); });
        for (Int row = worker.begin(rows); row < worker.end(rows); row++) {
            const Int n = row / a.out_height, top = row % a.out_height * a.stride;
            for (Int x = 0; x < a.out_width; x += count) {
                for (Int line = 0; line < lines; line++) {
                    const Int y = top + (shared ? line : line / a.wide) * a.dilation;
                    const Int left = x * a.stride + (shared ? 0 : line % a.wide * a.dilation);
                    image.along(pixels + line * span, span, n, y, left, shared ? 1 : a.stride);
                }
                kernel(sums, padded, pixels, lines, weights, channels);
                const Int done = lesser(count, a.out_width - x);
                for (float* sum = sums; a.normalizes && sum < sums + done * padded; sum += padded) {
                    for_vectors(channels, [=](Int i, Int n) { store(sum + i, load(sum + i, n) + load(bias + i, n), n); });
                    standardize(sum, sum, channels, a.epilogue.eps);
                }
                finish(sums, padded, row * a.out_width + x, done, 0, channels);
            }
        }
    });
}
