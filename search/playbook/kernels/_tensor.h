// Tensors and threads as the launchers pass them. Kernels compute in float32: other dtypes are converted row by row.
#pragma once
#include <stdlib.h>

#include "_simd.h"

enum Dtype : Int { FLOAT32, BFLOAT16, FLOAT16, BOOL };

typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

INLINE Vec widen(Halves halves, Dtype dtype) {
#if defined(IS_AVX) && defined(__AVX2__) && defined(__F16C__) && LANES > 4
    // GCC finds neither instruction by itself.
    Vec wide;
    if (dtype == BFLOAT16) asm("vpmovzxwd %1, %0" : "=v"(wide) : "v"(halves));
    else asm("vcvtph2ps %1, %0" : "=v"(wide) : "v"(halves));
    return dtype == BFLOAT16 ? (Vec)((Bits)wide << 16) : wide;
#else
    const Bits bits = __builtin_convertvector(halves, Bits);
    if (dtype == BFLOAT16) return (Vec)(bits << 16);
    const Bits size = bits & 0x7fff;
    const Bits subnormal = (Bits)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
    const Bits normal = (size << 13) + (size >= 0x7c00 ? Bits{} + (224 << 23) : Bits{} + (112 << 23));
    return (Vec)((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

template <Dtype DTYPE>
INLINE Vec load_as(const void* from, Int at, Int count = LANES) {
    if (DTYPE == FLOAT32) return load((const float*)from + at, count);
    Halves halves{};
    memcpy(&halves, (const uint16_t*)from + at, 2 * count);
    return widen(halves, DTYPE);
}

// Rounds to the nearest value, and ties to even.
INLINE Halves narrow(Vec x, Dtype dtype) {
    const Bits bits = (Bits)x;
    if (dtype == BFLOAT16) {
        return __builtin_convertvector(x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Bits{} + 0x7fc0, Halves);
    }
    const Bits size = bits & 0x7fffffff;
    // The last place of 0.5 in float32 is the step between subnormal float16 values, so the addition rounds.
    const Bits subnormal = (Bits)((Vec)size + 0.5f) - (126 << 23);
    const Bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const Bits finite = size < (113 << 23) ? subnormal : normal;
    const Bits special = x == x ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
    return __builtin_convertvector((size < (143 << 23) ? finite : special) | (bits >> 16 & 0x8000), Halves);
}

struct Tensor {
    void* data;
    Dtype dtype;

    explicit operator bool() const { return data; }

    // The values from index `at` on: in place if they are float32, else converted into `room`.
    const float* read(Int at, Int length, float* room) const {
        if (dtype == FLOAT32) return (const float*)data + at;
        convert(at, length, room);
        return room;
    }

    // Where to compute the values from index `at` on, before `commit`.
    float* draft(Int at, float* room) const { return dtype == FLOAT32 ? (float*)data + at : room; }

    void commit(Int at, Int length, const float* values) const {
        if (dtype != FLOAT32) write_halves(at, length, values);
        else if (values != (float*)data + at) memcpy((float*)data + at, values, length * sizeof(float));
    }

   private:
    __attribute__((noinline)) void convert(Int at, Int length, float* to) const {
        for_vectors(length, [=, from = data, dtype = dtype](Int i, Int n) {
            if (dtype == BFLOAT16) store(to + i, load_as<BFLOAT16>(from, at + i, n), n);
            else store(to + i, load_as<FLOAT16>(from, at + i, n), n);
        });
    }

    __attribute__((noinline)) void write_halves(Int at, Int length, const float* from) const {
        uint16_t* to = (uint16_t*)data + at;
        for_vectors(length, [=, dtype = dtype](Int i, Int count) {
            const Halves halves = narrow(load(from + i, count), dtype);
            memcpy(to + i, &halves, 2 * count);
        });
    }
};

struct Index {
    Int outer, middle, inner;
};

// A tensor of dense rows under three strided dimensions.
struct Rows : Tensor {
    Index strides;

    Int at(Index i) const { return i.outer * strides.outer + i.middle * strides.middle + i.inner * strides.inner; }
};

struct Sizes {
    Int rows, middle, inner, width;
};

// The OpenMP runtime that torch has loaded provides these. A second runtime would fight it for the cores.
extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num();
int omp_get_num_threads();
}

struct Worker {
    Int number, team;
    float* room;

    Int begin(Int count) const { return count * number / team; }
    Int end(Int count) const { return count * (number + 1) / team; }

    float* take(Int floats) {
        float* taken = room;
        room += round_up(floats, 16);
        return taken;
    }
};

// Waking the other threads costs about as much as reading this many values.
constexpr Int SMALL_JOB = 16384;

// Runs body(worker) on each thread, with `floats` of room for up to 16 takes. False if memory ran out.
template <class Body>
static bool parallel(Int threads, Int work, Int floats, Body body) {
    if (work < SMALL_JOB) threads = 1;
    const Int share = round_up(floats, 16) + 256;
    // Aligning by hand lets malloc hand the same block back on the next call, with its pages already mapped.
    void* memory = malloc((threads * share + 16) * sizeof(float));
    if (!memory) return false;
    struct Job {
        Body& body;
        float* room;
        Int share;
    } job = {body, (float*)round_up((Int)memory, 64), share};
    auto start = [](void* data) {
        const Job& job = *(Job*)data;
        const Int number = omp_get_thread_num();
        job.body(Worker{number, omp_get_num_threads(), job.room + number * job.share});
    };
    GOMP_parallel(start, &job, threads, 0);
    free(memory);
    return true;
}

// Calls body(index) for each of a worker's rows.
template <class Body>
INLINE void for_rows(const Worker& worker, Sizes sizes, Body body) {
    const Int begin = worker.begin(sizes.rows), end = worker.end(sizes.rows);
    Index i = {begin / (sizes.middle * sizes.inner), begin / sizes.inner % sizes.middle, begin % sizes.inner};
    for (Int row = begin; row < end; row++) {
        body(i);
        if (++i.inner < sizes.inner) continue;
        i.inner = 0;
        if (++i.middle == sizes.middle) i = {i.outer + 1, 0, 0};
    }
}
