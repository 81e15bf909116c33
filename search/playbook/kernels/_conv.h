// What the convolutions share: their arguments, the channels-last image that they read, and their epilogue.
#pragma once
#include "_activations.h"
#include "_tensor.h"
#include "_tile.h"

// Strides are in the order of [batch, channels, height, width].
struct Strided : Tensor {
    Int image, channel, row, column;
};

// A dense row of channels for each pixel, or else for each image.
struct Addend : Tensor {
    Int per_pixel;
};

struct Epilogue {
    Tensor bias, mean, variance, scale, shift;
    double eps;
    Addend residual, skip;
    Activation activation;
};

struct Layer {
    Int threads;
    Tensor out;
    Strided x;
    Int batch, channels, height, width, filters, out_height, out_width, tall, wide;
    Int stride, top, left, dilation, groups, upsample;
};

struct Arguments : Layer {
    Tensor weight, gate;
    Int taps_first;  // Whether the filters are channels last.
    Epilogue epilogue;
};

// to[c] = vector[c], or `otherwise` if there is no such vector.
static void read_vector(float* to, const Tensor& vector, Int length, float otherwise) {
    if (!vector) return for_vectors(length, [=](Int i, Int n) { store(to + i, splat(otherwise), n); });
    memmove(to, vector.read(0, length, to), length * sizeof(float));
}

// Turns sums into results. The folded scale and shift come from the live weights, on every call.
class Finisher {
   public:
    static Int room(const Arguments& a) { return 5 * round_up(a.filters + LANES, 16); }

    Finisher(const Arguments& a, Worker& worker) : a(a), e(a.epilogue) {
        const Int n = a.filters, padded = round_up(n + LANES, 16);
        scale = worker.take(5 * padded), shift = scale + padded, spare = shift + padded;
        read_vector(scale, e.scale, n, 1);
        read_vector(shift, e.shift, n, 0);
        if (e.variance) {
            read_vector(spare, e.variance, n, 1);
            const float eps = e.eps;
            for (Int c = 0; c < n; c++) scale[c] /= __builtin_sqrtf(spare[c] + eps);
        }
        read_vector(spare, e.bias, n, 0);
        read_vector(spare + padded, e.mean, n, 0);
        for (Int c = 0; c < n; c++) shift[c] += (spare[c] - spare[padded + c]) * scale[c];
    }

    // Finishes `width` channels from `first` on, for `count` pixels from `pixel` on, counted over the batch.
    __attribute__((noinline)) void operator()(const float* sums, Int stride, Int pixel, Int count, Int first,
                                              Int width) const {
        const float *scales = scale + first, *shifts = shift + first;
        const Int filters = a.filters;
        with_activation(e.activation, [&](auto function) __attribute__((always_inline)) {
            for (Int p = pixel; p < pixel + count; p++, sums += stride) {
                const float* before = e.residual ? read(e.residual, p, first, width, spare) : nullptr;
                const float* after = e.skip ? read(e.skip, p, first, width, spare + filters) : nullptr;
                float* out = a.out.draft(p * filters + first, spare + 2 * filters);
                auto one = [=](Int i, Int n) __attribute__((always_inline)) {
                    Vec y = load(sums + i, n) * load(scales + i) + load(shifts + i);
                    if (before) y += load(before + i, n);
                    y = function(y);
                    store(out + i, after ? y + load(after + i, n) : y, n);
                };
                for_vectors(width, one);
                if (a.out.dtype != FLOAT32) a.out.commit(p * filters + first, width, out);
            }
        });
    }

    // Asks for the memory that finishing a panel will touch.
    void prefetch(Int pixel, Int count, Int first) const {
        if (a.out.dtype != FLOAT32) return;
        const Addend& addend = e.residual ? e.residual : e.skip;
        for (Int r = 0, at = pixel * a.filters + first; r < count; r++, at += a.filters) {
            UNROLL for (Int i = 0; i < PANEL; i += 16) {
                __builtin_prefetch((float*)a.out.data + at + i, 1);
                if (addend.per_pixel) __builtin_prefetch((float*)addend.data + at + i);
            }
        }
    }

   private:
    const Arguments& a;
    const Epilogue& e;
    float *scale, *shift, *spare;

    const float* read(const Addend& addend, Int pixel, Int first, Int width, float* room) const {
        const Int row = addend.per_pixel ? pixel : pixel / (a.out_height * a.out_width);
        return addend.read(row * a.filters + first, width, room);
    }
};

// The input as dense float32 pixels. It is copied if it is not that already, if `framed` asks for real padding, or if
// `slack` asks that a whole vector can be read at any pixel.
class Image {
   public:
    const float *data, *zeros;
    Int height, width, top, left;

    Image(const Layer& a, bool framed, bool slack = false)
        : height(a.height), width(a.width), top(a.top), left(a.left), a(a) {
        const Strided& x = a.x;
        const bool dense = x.dtype == FLOAT32 && (x.channel == 1 || a.channels == 1) &&
                           (x.column == a.channels || width == 1) && (x.row == width * a.channels || height == 1) &&
                           (x.image == height * width * a.channels || a.batch == 1);
        if (framed) {
            height = greater(top + height, (a.out_height - 1) * a.stride + (a.tall - 1) * a.dilation + 1);
            width = greater(left + width, (a.out_width - 1) * a.stride + (a.wide - 1) * a.dilation + 1);
            top = left = 0;
        }
        const bool copies = !dense || slack || height != a.height || width != a.width;
        const Int blank = round_up(a.channels + LANES, 16), values = a.batch * height * width * a.channels;
        zeros = data = memory = (float*)malloc((blank + (copies ? values + LANES : 0)) * sizeof(float));
        if (!memory) return;
        memset(memory, 0, blank * sizeof(float));
        if (copies) store(memory + blank + values, Vec{});
        data = copies ? memory + blank : (const float*)x.data;
        const Int room = LANES * a.width + (a.width + 1) * round_up(a.channels, LANES);
        if (copies && !parallel(a.threads, values, room, [&](Worker worker) { copy(memory + blank, worker); })) data = nullptr;
    }

    ~Image() { free(memory); }

    // The pixel at a place in the padded and upsampled image.
    const float* at(Int image, Int y, Int x) const {
        y -= top, x -= left;
        if (y < 0 || x < 0) return zeros;
        if (a.upsample > 1) y /= a.upsample, x /= a.upsample;
        return y < height && x < width ? data + ((image * height + y) * width + x) * a.channels : zeros;
    }

    // to[i] = at(image, y, x + i * step)
    void along(const float** to, Int count, Int image, Int y, Int x, Int step) const {
        const float* start = at(image, y, x);
        const bool is_even = a.upsample == 1 && start != zeros && x - left + (count - 1) * step < width;
        if (is_even) for (Int i = 0; i < count; i++) to[i] = start + i * step * a.channels;
        else for (Int i = 0; i < count; i++) to[i] = at(image, y, x + i * step);
    }

   private:
    const Layer& a;
    float* memory;

    void copy(float* to, Worker worker) const {
        const Int channels = a.channels, padded = round_up(channels, LANES), length = a.width;
        float *room = worker.take(LANES * length), *pixels = worker.room;
        for (Int line = worker.begin(a.batch * height); line < worker.end(a.batch * height); line++) {
            const Int y = line % height - (a.top - top), at = line / height * a.x.image + y * a.x.row;
            float* row = to + line * width * channels;
            if (width != length || y < 0 || y >= a.height) memset(row, 0, width * channels * sizeof(float));
            if (y < 0 || y >= a.height) continue;
            row += (a.left - left) * channels;
            if ((a.x.channel == 1 || channels == 1) && a.x.column == channels) {
                memmove(row, a.x.read(at, length * channels, row), length * channels * sizeof(float));
            } else if (a.x.channel == 1 || channels == 1) {
                for (Int x = 0; x < length; x++, row += channels) {
                    memmove(row, a.x.read(at + x * a.x.column, channels, row), channels * sizeof(float));
                }
            } else if (channels < LANES) {
                for (Int c = 0; c < channels; c++) {
                    const float* plane = a.x.read(at + c * a.x.channel, length, room);
                    for (Int x = 0; x < length; x++) row[x * channels + c] = plane[x];
                }
            } else {
                transpose_into(pixels, padded, channels, length, [&](Int c, Int slot) {
                    return a.x.read(at + c * a.x.channel, length, room + slot * length);
                });
                for (Int x = 0; x < length; x++) memcpy(row + x * channels, pixels + x * padded, channels * sizeof(float));
            }
        }
    }
};

// The filters of one group that share a panel of the register tile.
struct Panel {
    Int group, first, count, vectors;
};

INLINE Int panels_in_group(const Arguments& a) { return ceil_div(a.filters / a.groups, PANEL); }

// A group's vectors are shared out evenly, since a panel of one vector has too few sums to hide their latency.
INLINE Panel panel_of(const Arguments& a, Int number) {
    const Int size = a.filters / a.groups, vectors = ceil_div(size, LANES), panels = panels_in_group(a);
    const Int group = number / panels, place = number % panels;
    const Int begin = vectors * place / panels, end = vectors * (place + 1) / panels;
    return {group, group * size + begin * LANES, lesser(end * LANES, size) - begin * LANES, end - begin};
}

// Filters that are needed next. They are fetched from memory at an even pace, behind the arithmetic.
struct Ahead {
    const char* at;
    Int pace;

    // For `count` values from `start` on, over so many `steps` of a product.
    Ahead(const Tensor& weight, Int start, Int count, Int steps) {
        const Int bytes = weight.dtype == FLOAT32 ? 4 : 2;
        at = (const char*)weight.data + start * bytes, pace = lesser(64, ceil_div(4 * count * bytes, greater(steps, 1)));
    }
};

template <int V>
INLINE void multiply_rows(Vec (&sums)[TALL][V], const float* const (&rows)[TALL], const float* weights, Int length,
                          Ahead& ahead) {
    Int k = 0;
    _Pragma("GCC unroll 1") for (; k + 4 <= length; k += 4, ahead.at += ahead.pace) {
        __builtin_prefetch(ahead.at, 0, 2);
        UNROLL for (int i = 0; i < 4; i++) multiply(sums, rows, k + i, weights + (k + i) * V * LANES);
    }
    _Pragma("GCC unroll 1") for (; k < length; k++) multiply(sums, rows, k, weights + k * V * LANES);
}

// Calls body(vectors) with a compile-time constant.
template <class Body>
INLINE void with_vectors(Int vectors, Body body) {
    if (vectors == 3) body(std::integral_constant<int, 3>{});
    else if (vectors == 2) body(std::integral_constant<int, 2>{});
    else body(std::integral_constant<int, 1>{});
}

// Cuts `rows` and `columns` further until every thread has the same number of tasks, or has many.
// `cost` says how many rows' worth of work a new cut across the rows repeats.
INLINE void share_out(Int& down, Int& across, Int rows, Int columns, Int threads, Int cost) {
    while (down * across % threads && down * across < 6 * threads) {
        if (across < columns && rows / down < cost) across++;
        else if (down < rows) down++;
        else break;
    }
}

INLINE Int next_task(Int& counter) { return __atomic_fetch_add(&counter, 1, __ATOMIC_RELAXED); }
