// activation(x @ weight.T + bias) * factor + residual, on weights that are read where they lie.
//
// A product packs one operand and broadcasts the other. Packing x lets the weights stream through once, with their
// loads hidden behind arithmetic, at the price of transposed sums. Packing the weights pays off over many rows of x.
#include "_activations.h"
#include "_tensor.h"
#include "_tile.h"

enum Method : Int { ROWS = 1, PACK_INPUT, PACK_WEIGHT, FINISH_ONLY };

// The value at (row, k) is at row * stride + k, or at k * stride + row if `transposed`.
struct Matrix : Tensor {
    Int rows, stride, transposed;
};

struct Arguments {
    Int threads;
    Tensor out;
    Matrix x, weight;
    Tensor bias;
    Matrix factor, residual;
    Int depth;
    Activation activation;
    Method method;
    Int block_floats;
};

struct Range {
    Int start, count;
};

// One of `parts` nearly equal parts, each starting at a multiple of `unit`.
INLINE Range part_of(Int total, Int unit, Int part, Int parts) {
    const Int units = ceil_div(total, unit), start = units * part / parts * unit;
    return {start, lesser(units * (part + 1) / parts * unit, total) - start};
}

// Finishes a block of the result from its sums, which it overwrites. `room` holds two rows.
__attribute__((noinline)) static void finish(const Arguments& a, Range rows, Range columns, float* sums, Int stride,
                                             float* room) {
    const Int count = columns.count;
    const float* bias = a.bias ? a.bias.read(columns.start, count, room + count) : nullptr;
    for (Int row = rows.start; row < rows.start + rows.count; row++, sums += stride) {
        const float* addend = bias;
        if (bias && (a.activation != IDENTITY || a.factor || a.residual)) {
            for_vectors(count, [=](Int i, Int n) { store(sums + i, load(sums + i, n) + load(bias + i, n), n); });
            addend = nullptr;
        }
        const float* factor = a.factor ? a.factor.read(row * a.factor.stride + columns.start, count, room) : nullptr;
        if (a.activation != IDENTITY || factor) activate(a.activation, sums, sums, factor, count);
        if (a.residual) addend = a.residual.read(row * a.residual.stride + columns.start, count, room);
        const Int at = row * a.weight.rows + columns.start;
        float* out = a.out.draft(at, sums);
        for_vectors(count, [=](Int i, Int n) {
            store(out + i, addend ? load(sums + i, n) + load(addend + i, n) : load(sums + i, n), n);
        });
        a.out.commit(at, count, out);
    }
}

// The sums of this many broadcast rows are finished together, while they are in the first-level cache.
constexpr Int STRIP = 32;

static void pack(float* panels, const Matrix& m, Range rows, Range depth, float* room) {
    if (!m.transposed) {
        return for_panels(rows.count, [&](Int first, Int vectors) __attribute__((noinline)) {
            const Int width = vectors * LANES, count = lesser(width, rows.count - first);
            transpose_into(panels + first * depth.count, width, count, depth.count, [&](Int row, Int slot) {
                const Int at = (rows.start + first + row) * m.stride + depth.start;
                return m.read(at, depth.count, room + slot * depth.count);
            });
        });
    }
    for (Int k = 0; k < depth.count; k++) {
        const float* from = m.read((depth.start + k) * m.stride + rows.start, rows.count, room);
        if (m.dtype == FLOAT32) {
            for (Int i = 0; i < rows.count; i += 16) __builtin_prefetch(from + 8 * m.stride + i);
        }
        for_panels(rows.count, [&](Int first, auto vectors) {
            float* to = panels + first * depth.count + k * vectors * LANES;
            const Int count = lesser(vectors * LANES, rows.count - first);
            for_vectors(count, [=](Int i, Int n) { store(to + i, load(from + first + i, n)); });
        });
    }
}

template <int V>
__attribute__((noinline)) static void add_tile(float* to, Int stride, bool fresh, const float* const (&rows)[TALL],
                                               const float* panel, Int depth, const char* ahead, Int pace) {
    Vec sums[TALL][V] = {};
    _Pragma("GCC unroll 4") for (Int k = 0; k < depth; k++, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        multiply(sums, rows, k, panel + k * V * LANES);
    }
    UNROLL for (int i = 0; i < TALL * V; i++) {
        float* sum = to + i / V * stride + i % V * LANES;
        store(sum, fresh ? sums[i / V][i % V] : sums[i / V][i % V] + load(sum));
    }
}

// Adds the products of a strip of streamed rows with the packed panels, `width` columns in all.
static void add_strip(float* sums, Int stride, bool fresh, const Matrix& streamed, Range strip, Range depth,
                      const float* panels, Int width, float* room) {
    // While the panels pass one tile's rows, they share out the fetching of the next tile's.
    const Int pace = ceil_div(TALL, ceil_div(width, PANEL)), bytes = streamed.dtype == FLOAT32 ? 4 : 2;
    for (Int row = 0; row < strip.count; row += TALL) {
        const float* rows[TALL];
        for (int r = 0; r < TALL; r++) {
            const Int at = lesser(strip.start + row + r, streamed.rows - 1) * streamed.stride + depth.start;
            rows[r] = streamed.read(at, depth.count, room + r * depth.count);
        }
        Int fetched = 0;
        for_panels(width, [&](Int first, auto vectors) {
            const Int next = (strip.start + row + TALL + fetched) * streamed.stride + depth.start;
            add_tile<vectors>(sums + row * stride + first, stride, fresh, rows, panels + first * depth.count,
                              depth.count, (const char*)streamed.data + next * bytes, pace * bytes);
            if (fetched + pace < TALL) fetched += pace;
        });
    }
}

// A task is a block of the result. It is summed by layers, each thin enough for its panels to stay in the cache.
static bool multiply_by_panels(const Arguments& a) {
    const bool flipped = a.method == PACK_INPUT;
    const Matrix &packed = flipped ? a.x : a.weight, &streamed = flipped ? a.weight : a.x;
    Int across = ceil_div(packed.rows, 192), down = ceil_div(streamed.rows, 1024);
    while (across * down % a.threads && across * down < 8 * a.threads) {
        // Splitting the streamed rows repeats the packing, so that stops at short runs.
        if (streamed.rows / down >= 2 * packed.rows / across || packed.rows / across < 2 * PANEL) down++;
        else across++;
    }
    const Int wide = round_up(ceil_div(packed.rows, across), LANES), stride = round_up(wide, 16) | 16;
    const Int layers = ceil_div(a.depth, greater(a.block_floats / wide, 16));
    const Int deep = round_up(ceil_div(a.depth, layers), 16);
    const Int kept = layers > 1 ? round_up(ceil_div(streamed.rows, down), STRIP) : STRIP;
    const Int room_size = greater(16 * deep, 2 * greater(wide, STRIP));
    const Int floats = wide * deep + kept * stride + LANES * STRIP + room_size;
    Int next = 0;
    return parallel(a.threads, packed.rows * streamed.rows * a.depth / 16, floats, [&](Worker worker) {
        float *panels = worker.take(wide * deep), *all_sums = worker.take(kept * stride);
        float *upright = worker.take(LANES * STRIP), *room = worker.take(room_size);
        for (Int task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < across * down;) {
            const Range columns = part_of(packed.rows, LANES, task % across, across);
            const Range rows = part_of(streamed.rows, 16, task / across, down);
            for (Int layer = 0; layer < layers && rows.count > 0; layer++) {
                const Range depth = part_of(a.depth, 16, layer, layers);
                pack(panels, packed, columns, depth, room);
                for (Int top = 0; top < rows.count; top += STRIP) {
                    const Range strip = {rows.start + top, lesser(STRIP, rows.count - top)};
                    float* sums = all_sums + top % kept * stride;
                    add_strip(sums, stride, layer == 0, streamed, strip, depth, panels, columns.count, room);
                    if (layer < layers - 1) continue;
                    if (!flipped) finish(a, strip, columns, sums, stride, room);
                    for (Int first = 0; flipped && first < columns.count; first += LANES) {
                        transpose_into(upright, STRIP, strip.count, LANES,
                                       [&](Int row, Int) { return sums + row * stride + first; });
                        const Range few = {columns.start + first, lesser(LANES, columns.count - first)};
                        finish(a, few, strip, upright, STRIP, room);
                    }
                }
            }
        }
    });
}

// to[m * stride + r * gap] = the dot product of the weights' row `first + r * gap` and row m of x, for four rows by M.
template <Dtype DTYPE, int M>
__attribute__((noinline)) static void dot_rows(float* to, Int stride, const Matrix& w, Int first, Int gap,
                                               const float* x, Int depth) {
    constexpr Int BYTES = DTYPE == FLOAT32 ? 4 : 2;
    const Int padded = round_up(depth, 16);
    const char* rows[4];
    UNROLL for (int r = 0; r < 4; r++) rows[r] = (char*)w.data + lesser(first + r * gap, w.rows - 1) * w.stride * BYTES;
    Vec sums[4][M] = {};
    for_vectors(depth, [&](Int k, Int n) __attribute__((always_inline)) {
        UNROLL for (int r = 0; r < 4; r++) {
            __builtin_prefetch(rows[r] + k * BYTES + 1024);
            const Vec weight = load_as<DTYPE>(rows[r], k, n);
            UNROLL for (int m = 0; m < M; m++) sums[r][m] += weight * load(x + m * padded + k);
        }
    });
    UNROLL for (int i = 0; i < 4 * M; i++) to[i / 4 * stride + i % 4 * gap] = lane_sum(sums[i % 4][i / 4]);
}

// x has `count` rows, padded with zeros to a multiple of 16.
template <Dtype DTYPE>
static void dot_columns(float* sums, Int stride, const Matrix& w, Range columns, const float* x, Int count, Int depth) {
    // Rows far apart make four long runs through memory, which it serves a quarter faster than many short ones.
    const Int gap = ceil_div(columns.count, 4);
    for (Int column = 0; column < gap; column++) {
        for (Int m = 0; m < count; m += 2) {
            const auto dot = count - m > 1 ? dot_rows<DTYPE, 2> : dot_rows<DTYPE, 1>;
            dot(sums + m * stride + column, stride, w, columns.start + column, gap, x + m * round_up(depth, 16), depth);
        }
    }
}

// The same for transposed weights, which are read along their own rows. `room` holds four of those.
static void sweep_columns(float* sums, Int stride, const Matrix& w, Range columns, const float* x, Int count,
                          Int depth, float* room) {
    for (Int m = 0; m < count; m++) memset(sums + m * stride, 0, round_up(columns.count, 16) * sizeof(float));
    const Int gap = ceil_div(depth, 4), padded = round_up(depth, 16);
    for (Int k = 0; k < gap; k++) {
        const float* four[4];
        for (int r = 0; r < 4; r++) {
            const Int at = lesser(k + r * gap, depth - 1) * w.stride + columns.start;
            four[r] = w.read(at, columns.count, room + r * stride);
        }
        for (Int m = 0; m < count; m++) {
            const float *row = x + m * padded + k, factors[4] = {row[0], row[gap], row[2 * gap], row[3 * gap]};
            add_four_rows(sums + m * stride, four, factors, columns.count, m == 0 && w.dtype == FLOAT32 ? w.stride : 0);
        }
    }
}

// For a few rows of x, where reading the weights is all the cost: nothing is packed.
static bool multiply_by_rows(const Arguments& a) {
    const Matrix& w = a.weight;
    const Int count = a.x.rows, depth = a.depth, padded = round_up(depth, 16), wide = w.transposed ? 4112 : 256;
    const Int room_size = 4 * greater(padded, wide);
    return parallel(a.threads, w.rows * depth / 2, count * (padded + wide) + room_size, [&](Worker worker) {
        float *x = worker.take(count * padded), *sums = worker.take(count * wide), *room = worker.take(room_size);
        for (Int m = 0; m < count; m++) {
            memcpy(x + m * padded, a.x.read(m * a.x.stride, depth, room), depth * sizeof(float));
            memset(x + m * padded + depth, 0, (padded - depth) * sizeof(float));
        }
        const Range share = part_of(w.rows, 16, worker.number, worker.team);
        for (Int done = 0; done < share.count; done += wide) {
            const Range columns = {share.start + done, lesser(wide, share.count - done)};
            if (w.transposed) sweep_columns(sums, wide, w, columns, x, count, depth, room);
            else if (w.dtype == FLOAT32) dot_columns<FLOAT32>(sums, wide, w, columns, x, count, depth);
            else if (w.dtype == BFLOAT16) dot_columns<BFLOAT16>(sums, wide, w, columns, x, count, depth);
            else dot_columns<FLOAT16>(sums, wide, w, columns, x, count, depth);
            finish(a, {0, count}, columns, sums, wide, room);
        }
    });
}

// Here x is the product, made by another library.
static bool finish_only(const Arguments& a) {
    const Int width = a.weight.rows;
    return parallel(a.threads, a.x.rows * width, 3 * width, [&](Worker worker) {
        float *sums = worker.take(width), *room = worker.take(2 * width);
        for (Int row = worker.begin(a.x.rows); row < worker.end(a.x.rows); row++) {
            finish(a, {row, 1}, {0, width}, const_cast<float*>(a.x.read(row * width, width, sums)), 0, room);
        }
    });
}

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    return a.method == ROWS ? multiply_by_rows(a) : a.method == FINISH_ONLY ? finish_only(a) : multiply_by_panels(a);
}
