// GroupNorm and an activation: one pass for the moments, and one for the result.
//
// Moments are taken by blocks that fit the cache, each about its own mean, so inputs far from zero lose nothing.
#include "_activations.h"
#include "_tensor.h"

struct Arguments {
    Int threads;
    Tensor out, x, weight, bias;
    Int batch, channels, positions, groups, channels_last;
    Activation activation;
    double eps;
};

constexpr Int BLOCK = 4096;

struct Moments {
    double count, mean, squares;

    void add(Moments other) {
        if (!other.count) return;
        const double gap = other.mean - mean, share = other.count / (count + other.count);
        *this = {count + other.count, mean + gap * share, squares + other.squares + gap * gap * count * share};
    }

    float scale(double eps) const { return 1 / __builtin_sqrt(squares / count + eps); }
};

INLINE float entry(const Tensor& vector, Int channel, float otherwise) {
    float room;
    return vector ? *vector.read(channel, 1, &room) : otherwise;
}

static void normalize_planes(const Arguments& a, Worker worker) {
    const Int size = a.channels / a.groups, values = size * a.positions, tasks = a.batch * a.groups;
    for (Int task = worker.begin(tasks); task < worker.end(tasks); task++) {
        Moments moments{};
        for (Int start = 0; start < values; start += BLOCK) {
            const Int count = lesser(BLOCK, values - start);
            const float* x = a.x.read(task * values + start, count, worker.room);
            const float mean = row_sum(x, count, x[0], [first = x[0]](Vec v) { return v - first; }) / count + x[0];
            moments.add({(double)count, mean, row_sum(x, count, mean, [=](Vec v) { return (v - mean) * (v - mean); })});
        }
        const float mean = moments.mean, group_scale = moments.scale(a.eps);
        for (Int plane = task * size; plane < (task + 1) * size; plane++) {
            const float scale = group_scale * entry(a.weight, plane % a.channels, 1);
            const float bias = entry(a.bias, plane % a.channels, 0);
            for (Int start = 0; start < a.positions; start += BLOCK) {
                const Int at = plane * a.positions + start, count = lesser(BLOCK, a.positions - start);
                const float* x = a.x.read(at, count, worker.room);
                float* out = a.out.draft(at, worker.room);
                for_vectors(count, [=](Int i, Int n) { store(out + i, (load(x + i, n) - mean) * scale + bias, n); });
                if (a.activation != IDENTITY) activate(a.activation, out, out, nullptr, count);
                a.out.commit(at, count, out);
            }
        }
    }
}

// Calls body(image, at, pixels) for each block of at most `most` pixels in a worker's share.
template <class Body>
INLINE void for_blocks(const Arguments& a, const Worker& worker, Int most, Body body) {
    const Int end = worker.end(a.batch * a.positions);
    for (Int pixel = worker.begin(a.batch * a.positions), count; pixel < end; pixel += count) {
        count = lesser(most, lesser(end - pixel, a.positions - pixel % a.positions));
        body(pixel / a.positions, pixel * a.channels, count);
    }
}

// `found` is [threads, batch, groups].
static void measure_pixels(const Arguments& a, Worker worker, Moments* found) {
    const Int channels = a.channels, size = channels / a.groups;
    float *room = worker.take(channels), *first_room = worker.take(channels);
    float *means = worker.take(channels), *squares = worker.take(channels);
    for_blocks(a, worker, 128, [&](Int image, Int at, Int pixels) {
        const float* first = a.x.read(at, channels, first_room);
        memset(means, 0, channels * sizeof(float));
        memset(squares, 0, channels * sizeof(float));
        for (Int p = 1; p < pixels; p++) {
            const float* x = a.x.read(at + p * channels, channels, room);
            for_vectors(channels, [=](Int i, Int n) {
                const Vec gap = load(x + i, n) - load(first + i, n);
                store(means + i, load(means + i, n) + gap, n);
                store(squares + i, load(squares + i, n) + gap * gap, n);
            });
        }
        for (Int c = 0; c < channels; c++) {
            const float shift = means[c] / pixels;
            squares[c] -= means[c] * shift;
            means[c] = first[c] + shift;
        }
        for (Int group = 0; group < a.groups; group++) {
            Moments block = {(double)size * pixels, 0, 0};
            for (Int c = group * size; c < (group + 1) * size; c++) block.mean += means[c];
            block.mean /= size;
            for (Int c = group * size; c < (group + 1) * size; c++) {
                block.squares += squares[c] + pixels * (means[c] - block.mean) * (means[c] - block.mean);
            }
            found[(worker.number * a.batch + image) * a.groups + group].add(block);
        }
    });
}

static void normalize_pixels(const Arguments& a, Worker worker, Int most, const Moments* found) {
    const Int channels = a.channels, size = channels / a.groups;
    float *room = worker.take(most * channels), *mean = worker.take(channels);
    float *scale = worker.take(channels), *bias = worker.take(channels);
    Int prepared = -1;
    for_blocks(a, worker, most, [&](Int image, Int at, Int pixels) {
        for (Int group = 0; image != prepared && group < a.groups; group++) {
            Moments moments{};
            for (Int t = 0; t < a.threads; t++) moments.add(found[(t * a.batch + image) * a.groups + group]);
            for (Int c = group * size; c < (group + 1) * size; c++) {
                mean[c] = moments.mean;
                scale[c] = moments.scale(a.eps) * entry(a.weight, c, 1);
                bias[c] = entry(a.bias, c, 0);
            }
        }
        prepared = image;
        const float* x = a.x.read(at, pixels * channels, room);
        float* out = a.out.draft(at, room);
        for (Int p = 0; p < pixels * channels; p += channels) {
            for_vectors(channels, [=](Int i, Int n) {
                const Vec centred = load(x + p + i, n) - load(mean + i, n);
                store(out + p + i, centred * load(scale + i, n) + load(bias + i, n), n);
            });
        }
        if (a.activation != IDENTITY) activate(a.activation, out, out, nullptr, pixels * channels);
        a.out.commit(at, pixels * channels, out);
    });
}

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const Int work = a.batch * a.channels * a.positions;
    if (!a.channels_last) return parallel(a.threads, work, BLOCK, [&](Worker worker) { normalize_planes(a, worker); });
    const Int most = ceil_div(BLOCK, a.channels), room = (most + 3) * a.channels;
    Moments* found = (Moments*)calloc(a.threads * a.batch * a.groups, sizeof(Moments));
    const bool done = found &&
                      parallel(a.threads, work, room, [&](Worker worker) { measure_pixels(a, worker, found); }) &&
                      parallel(a.threads, work, room, [&](Worker worker) { normalize_pixels(a, worker, most, found); });
    free(found);
    return done;
}
