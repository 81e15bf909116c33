// A convolution as a matrix product whose rows are read in place from the image: nothing is unfolded.
#include "_conv.h"

// Packed weights of this many floats stay in the second-level cache while the pixels stream past.
constexpr Int BUDGET = 48 * 1024;

// The depth of the product is `runs` stretches of `length` values, each dense in the image.
struct Depth {
    Int runs, length, total;
};

// to[order[k] * width + f] = filter f's value k, for one vector of filters.
static void pack(float* to, Int width, const float* const* filters, const Int* order, Int total) {
    Int k = 0;
    for (; k + LANES <= total; k += LANES) {
        Vec block[LANES];
        UNROLL for (int f = 0; f < LANES; f++) block[f] = load(filters[f] + k);
        transpose<1>(block, std::make_integer_sequence<int, LANES>{});
        UNROLL for (int i = 0; i < LANES; i++) store(to + order[k + i] * width, block[i]);
    }
    for (; k < total; k++) {
        for (int f = 0; f < LANES; f++) to[order[k] * width + f] = filters[f][k];
    }
}

// `starts` is [runs, TALL].
template <int V>
__attribute__((noinline)) static void multiply_tile(float* to, Int stride, const float* const* starts, Int offset,
                                                    const float* weights, Depth depth, Ahead& next) {
    Vec sums[TALL][V] = {};
    Ahead ahead = next;
    for (Int run = 0; run < depth.runs; run++) {
        const float* rows[TALL];
        UNROLL for (int r = 0; r < TALL; r++) rows[r] = starts[run * TALL + r] + offset;
        multiply_rows(sums, rows, weights, depth.length, ahead);
        weights += depth.length * V * LANES;
    }
    next = ahead;
    UNROLL for (int i = 0; i < TALL * V; i++) store(to + i / V * stride + i % V * LANES, sums[i / V][i % V]);
}

// For a pixel or two, as in a gate's own layers, reading the filters is all the cost: nothing is packed.
static bool multiply_by_dots(const Arguments& a, const Image& image, Int pixels) {
    const Int depth = a.channels, floats = 4 * depth + pixels * a.filters + Finisher::room(a);
    return parallel(a.threads, a.filters * depth / 4, floats, [&](Worker worker) {
        float *room = worker.take(4 * depth), *sums = worker.take(pixels * a.filters);
        const Int begin = worker.begin(a.filters), end = worker.end(a.filters);
        for (Int first = begin; first < end; first += 4) {
            const float* filters[4];
            for (Int f = 0; f < 4; f++) filters[f] = a.weight.read(lesser(first + f, end - 1) * depth, depth, room + f * depth);
            for (Int p = 0; p < pixels; p++) {
                Vec dots[4] = {};
                for_vectors(depth, [&](Int k, Int n) __attribute__((always_inline)) {
                    const Vec x = load(image.data + p * depth + k, n);
                    UNROLL for (int f = 0; f < 4; f++) dots[f] += x * load(filters[f] + k, n);
                });
                for (Int f = 0; f < lesser(4, end - first); f++) sums[p * a.filters + first + f] = lane_sum(dots[f]);
            }
        }
        Finisher(a, worker)(sums + begin, a.filters, 0, pixels, begin, end - begin);
    });
}

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const Int size = a.channels / a.groups, taps = a.tall * a.wide, pixels = a.batch * a.out_height * a.out_width;
    // With few channels, a whole row of the window is one run, which needs the padding to be real.
    const bool by_rows = size < 16 && a.groups == 1 && a.dilation == 1 && a.upsample == 1 && a.wide > 1 && !a.gate;
    const Image image(a, by_rows);
    if (!image.data) return false;
    const bool is_dense = taps == 1 && a.groups == 1 && a.height * a.width == 1 && pixels == a.batch && !a.top && !a.left;
    if (is_dense && !a.gate && pixels < TALL && size >= 32 && size % LANES == 0) return multiply_by_dots(a, image, pixels);
    const Depth depth = {by_rows ? a.tall : taps, by_rows ? a.wide * size : size, taps * size};
    const Int panels = a.groups * panels_in_group(a), strips = ceil_div(pixels, TALL);
    Int across = ceil_div(panels, greater(1, BUDGET / (PANEL * depth.total))), down = 1;
    share_out(down, across, strips, panels, a.threads, a.filters / TALL);
    const Int most = ceil_div(panels, across), stride = most * PANEL + LANES, table = depth.runs * TALL;
    const Int gated = a.gate ? table * a.channels : 0;
    const Int floats = (most * PANEL + LANES + 2) * depth.total + TALL * stride + 2 * table + 8 * most + gated + a.channels;
    return parallel(a.threads, (pixels + 8) * a.filters / 16 * depth.total, floats + Finisher::room(a), [&](Worker worker) {
        const Finisher finish(a, worker);
        float *packed = worker.take(most * PANEL * depth.total), *room = worker.take(LANES * depth.total);
        float *sums = worker.take(TALL * stride), *scaled = worker.take(gated), *gate_room = worker.take(a.channels);
        const float** starts = (const float**)worker.take(2 * table);
        Panel* own = (Panel*)worker.take(8 * most);
        Int* order = (Int*)worker.take(2 * depth.total);
        for (Int c = 0; c < size; c++) {
            for (Int tap = 0; tap < taps; tap++) order[a.taps_first ? tap * size + c : c * taps + tap] = tap * size + c;
        }
        for (Int task = worker.begin(across * down); task < worker.end(across * down); task++) {
            const Int block = task % across, part = task / across;
            const Int first = panels * block / across, count = panels * (block + 1) / across - first;
            for (Int p = 0; p < count; p++) {
                const Panel panel = own[p] = panel_of(a, first + p);
                for (Int v = 0; v < panel.vectors * LANES; v += LANES) {
                    const float* filters[LANES];
                    for (Int f = 0; f < LANES; f++) {
                        const Int filter = panel.first + lesser(v + f, panel.count - 1);
                        filters[f] = a.weight.read(filter * depth.total, depth.total, room + f * depth.total);
                    }
                    pack(packed + p * PANEL * depth.total + v, panel.vectors * LANES, filters, order, depth.total);
                }
            }
            const Int begin = strips * part / down * TALL, end = lesser(strips * (part + 1) / down * TALL, pixels);
            const Int column = own[0].first, columns = own[count - 1].first + own[count - 1].count - column;
            const Int later = panel_of(a, lesser(first + count, panels - 1)).first * depth.total;
            Ahead ahead(a.weight, later, first + count < panels ? columns * depth.total : 0,
                        ceil_div(end - begin, TALL) * count * depth.total);
            Int x = begin % a.out_width, y = begin / a.out_width % a.out_height, n = begin / a.out_width / a.out_height;
            for (Int pixel = begin; pixel < end; pixel += TALL) {
                for (Int r = 0; r < TALL; r++) {
                    const float** start = starts + r;
                    for (Int dy = 0; dy < a.tall; dy++) {
                        for (Int dx = 0; dx < (by_rows ? 1 : a.wide); dx++, start += TALL) {
                            *start = image.at(n, y * a.stride + dy * a.dilation, x * a.stride + dx * a.dilation);
                            if (!a.gate || *start == image.zeros) continue;
                            const float *gate = a.gate.read(n * a.channels, a.channels, gate_room), *from = *start;
                            float* to = scaled + (start - starts) * a.channels;
                            for_vectors(a.channels, [=](Int i, Int m) { store(to + i, load(from + i, m) * load(gate + i, m), m); });
                            *start = to;
                        }
                    }
                    if (pixel + r + 1 >= end || ++x < a.out_width) continue;
                    x = 0;
                    if (++y == a.out_height) y = 0, n++;
                }
                for (Int p = 0; p < count; p++) {
                    finish.prefetch(pixel, TALL, own[p].first);
                    with_vectors(own[p].vectors, [&](auto vectors) {
                        multiply_tile<vectors>(sums + own[p].first - column, stride, starts, own[p].group * size,
                                               packed + p * PANEL * depth.total, depth, ahead);
                    });
                }
                finish(sums, stride, pixel, lesser(TALL, end - pixel), column, columns);
            }
        }
    });
}
