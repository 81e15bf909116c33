// A 3 by 3 convolution by Winograd's method: a tile of 4 by 4 results takes 36 products for each channel, not 144.
//
// The polynomials are evaluated at 0, ±3/4, ±3/2 and infinity, which rounds less than the usual ±1 and ±2 do.
// Filters are transformed on every call, a cached block at a time, so nothing can go stale.
#include "_conv.h"

constexpr float P = 0.75f, Q = 1.5f, PP = P * P, QQ = Q * Q;
constexpr Int CHUNK = 32;  // Channels in a block of transformed filters.
constexpr Int MOST_TILES = 64;

// Each transform reads `in(i)` and hands its results to `out(i, value)`.
constexpr auto spread_input = [](auto in, auto out) __attribute__((always_inline)) {
    const Vec d1 = in(1), d2 = in(2), d3 = in(3), d4 = in(4);
    out(0, in(0) * (PP * QQ) - d2 * (PP + QQ) + d4);
    const Vec even_p = d4 - d2 * QQ, odd_p = d3 - d1 * QQ, even_q = d4 - d2 * PP, odd_q = d3 - d1 * PP;
    out(1, even_p + odd_p * P), out(2, even_p - odd_p * P), out(3, even_q + odd_q * Q), out(4, even_q - odd_q * Q);
    out(5, d1 * (PP * QQ) - d3 * (PP + QQ) + in(5));
};

// Its usual divisors are left to `gather_output`, which runs less often.
constexpr auto spread_filter = [](auto in, auto out) __attribute__((always_inline)) {
    const Vec g0 = in(0), g1 = in(1), g2 = in(2), even_p = g0 + g2 * PP, even_q = g0 + g2 * QQ;
    out(0, g0), out(1, even_p + g1 * P), out(2, even_p - g1 * P), out(3, even_q + g1 * Q), out(4, even_q - g1 * Q), out(5, g2);
};

constexpr auto gather_output = [](auto in, auto out) __attribute__((always_inline)) {
    constexpr float AT_P = 1 / (2 * PP * (PP - QQ)), AT_Q = 1 / (2 * QQ * (QQ - PP));
    const Vec even_p = in(1) + in(2), odd_p = in(1) - in(2), even_q = in(3) + in(4), odd_q = in(3) - in(4);
    out(0, in(0) * (1 / (PP * QQ)) + even_p * AT_P + even_q * AT_Q);
    out(1, odd_p * (P * AT_P) + odd_q * (Q * AT_Q));
    out(2, even_p * (PP * AT_P) + even_q * (QQ * AT_Q));
    out(3, odd_p * (PP * P * AT_P) + odd_q * (QQ * Q * AT_Q) + in(5));
};

// Applies a transform from FROM to TO values down the columns, and then along the rows.
template <int FROM, int TO, class Transform, class In, class Out>
INLINE void both_ways(Transform transform, In in, Out out) {
    Vec half[TO][FROM];
    UNROLL for (int x = 0; x < FROM; x++) {
        transform([&](int y) __attribute__((always_inline)) { return in(y * FROM + x); },
                  [&](int y, Vec v) __attribute__((always_inline)) { half[y][x] = v; });
    }
    UNROLL for (int y = 0; y < TO; y++) {
        transform([&](int x) __attribute__((always_inline)) { return half[y][x]; },
                  [&](int x, Vec v) __attribute__((always_inline)) { out(y * TO + x, v); });
    }
}

// `to` is 36 planes of [count, panel's width], for the channels from `start` on.
__attribute__((noinline)) static void transform_filters(float* to, Int plane, const Arguments& a, Panel panel, Int start,
                                                        Int count, float* room) {
    const Int size = a.channels / a.groups, width = panel.vectors * LANES;
    const Int runs = a.taps_first ? 9 : 1, length = 9 * count / runs;
    const Int tap_step = (a.taps_first ? count : 1) * LANES, channel_step = (a.taps_first ? 1 : 9) * LANES;
    float* turned = room + LANES * 9 * CHUNK;
    for (Int v = 0; v < width; v += LANES) {
        for (Int run = 0; run < runs; run++) {
            transpose_into(turned + run * length * LANES, LANES, lesser(LANES, panel.count - v), length, [&](Int f, Int slot) {
                const Int at = (panel.first + v + f) * 9 * size + run * size + start * 9 / runs;
                return a.weight.read(at, length, room + slot * length);
            });
        }
        for (Int c = 0; c < count; c++) {
            both_ways<3, 6>(spread_filter, [=](int tap) { return load(turned + c * channel_step + tap * tap_step); },
                            [=](int i, Vec u) { store(to + i * plane + c * width + v, u); });
        }
    }
}

// sums[tile] += inputs[tile] @ filters, in one of the 36 planes.
template <int V>
__attribute__((noinline)) static void multiply_plane(float* sums, bool fresh, const float* inputs, const float* filters,
                                                     Int tiles, Int count, Ahead& next) {
    Ahead ahead = next;
    for (Int tile = 0; tile < tiles; tile += TALL, sums += TALL * PANEL, inputs += TALL * CHUNK) {
        Vec part[TALL][V] = {};
        const float* rows[TALL];
        UNROLL for (int r = 0; r < TALL; r++) rows[r] = inputs + r * CHUNK;
        multiply_rows(part, rows, filters, count, ahead);
        UNROLL for (int i = 0; i < TALL * V; i++) {
            float* sum = sums + i / V * PANEL + i % V * LANES;
            store(sum, fresh ? part[i / V][i % V] : part[i / V][i % V] + load(sum));
        }
    }
    next = ahead;
}

struct Place {
    Int image, y, x;
};

// `to` is [chunks, 36 planes, CHUNK] for one tile.
__attribute__((noinline)) static void transform_input(float* to, Int plane, const Image& image, Place place, Int first,
                                                      Int size) {
    const float* pixels[36];
    for (Int y = 0; y < 6; y++) image.along(pixels + 6 * y, 6, place.image, place.y + y, place.x, 1);
    for_vectors(size, [&](Int c, Int n) __attribute__((always_inline)) {
        float* slot = to + c / CHUNK * 36 * plane + c % CHUNK;
        both_ways<6, 6>(spread_input, [&](int i) { return load(pixels[i] + first + c, n); },
                        [=](int i, Vec v) { store(slot + i * plane, v); });
    });
}

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const Image image(a, false);
    if (!image.data) return false;
    const Int size = a.channels / a.groups, chunks = ceil_div(size, CHUNK), panels = a.groups * panels_in_group(a);
    const Int rows = ceil_div(a.out_height, 4), columns = ceil_div(a.out_width, 4), tiles = a.batch * rows * columns;
    const Int strips = ceil_div(tiles, TALL);
    Int down = ceil_div(tiles, MOST_TILES), across = 1;
    share_out(down, across, strips, panels, a.threads, a.filters / TALL);
    // An odd number of cache lines between planes keeps them from falling into one set of the cache.
    const Int most = ceil_div(strips, down) * TALL, input_plane = most * CHUNK | 16;
    const Int filter_plane = CHUNK * PANEL | 16, sum_plane = round_up(most * PANEL, 16) | 16;
    const Int floats = 36 * (chunks * input_plane + filter_plane + sum_plane) + 18 * LANES * CHUNK + 16 * PANEL;
    auto place_of = [&](Int tile) { return Place{tile / columns / rows, tile / columns % rows * 4, tile % columns * 4}; };
    Int counter = 0;
    return parallel(a.threads, tiles * a.filters * size, floats + Finisher::room(a), [&](Worker worker) {
        const Finisher finish(a, worker);
        float *inputs = worker.take(36 * chunks * input_plane), *filters = worker.take(36 * filter_plane);
        float *sums = worker.take(36 * sum_plane), *room = worker.take(18 * LANES * CHUNK), *block = worker.take(16 * PANEL);
        for (Int task; (task = next_task(counter)) < across * down;) {
            const Int part = task / across, share = task % across, begin = strips * part / down * TALL;
            const Int count = lesser(strips * (part + 1) / down * TALL, tiles) - begin;
            for (Int p = panels * share / across, group = -1; p < panels * (share + 1) / across; p++) {
                const Panel panel = panel_of(a, p);
                for (Int t = 0; panel.group != group && t < round_up(count, TALL); t++) {
                    const Place place = place_of(begin + lesser(t, count - 1));
                    transform_input(inputs + t * CHUNK, input_plane, image, place, panel.group * size, size);
                }
                group = panel.group;
                const Int later = p + 1 < panels ? panel.count * 9 * size : 0;
                Ahead ahead(a.weight, panel.first * 9 * size + later, later, 36 * size * ceil_div(count, TALL));
                for (Int chunk = 0; chunk < chunks; chunk++) {
                    const Int depth = lesser(CHUNK, size - chunk * CHUNK);
                    transform_filters(filters, filter_plane, a, panel, chunk * CHUNK, depth, room);
                    with_vectors(panel.vectors, [&](auto vectors) {
                        for (Int i = 0; i < 36; i++) {
                            multiply_plane<vectors>(sums + i * sum_plane, !chunk, inputs + (chunk * 36 + i) * input_plane,
                                                    filters + i * filter_plane, count, depth, ahead);
                        }
                    });
                }
                for (Int t = 0; t < count; t++) {
                    for (Int v = 0; v < panel.count; v += LANES) {
                        both_ways<6, 4>(gather_output, [=](int i) { return load(sums + i * sum_plane + t * PANEL + v); },
                                        [=](int i, Vec y) { store(block + i * PANEL + v, y); });
                    }
                    const auto [n, top, x] = place_of(begin + t);
                    for (Int y = top; y < lesser(top + 4, a.out_height); y++) {
                        finish(block + (y - top) * 4 * PANEL, PANEL, (n * a.out_height + y) * a.out_width + x,
                               lesser(4, a.out_width - x), panel.first, panel.count);
                    }
                }
            }
        }
    });
}
