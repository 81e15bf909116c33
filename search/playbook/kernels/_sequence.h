// Tensors of [batch, tokens, channels] that are dense along either of the last two, read in tiles of float32.
#pragma once
#include "_tensor.h"
#include "_tile.h"

struct Window {
    Int row, token, tokens, channel, channels;
};

struct Sequence : Tensor {
    Int row_stride, token_stride, channel_stride;

    Int at(Int row, Int token, Int channel) const {
        return row * row_stride + token * token_stride + channel * channel_stride;
    }

    // to[t * stride + c], where `stride` is a multiple of LANES. `room` holds LANES rows of the window's tokens.
    __attribute__((noinline)) void tile(float* to, Int stride, Window w, float* room) const {
        if (channel_stride != 1) {
            return transpose_into(to, stride, w.channels, w.tokens, [&](Int c, Int slot) {
                return read(at(w.row, w.token, w.channel + c), w.tokens, room + slot * w.tokens);
            });
        }
        for (Int t = 0; t < w.tokens; t++, to += stride) {
            const float* from = read(at(w.row, w.token + t, w.channel), w.channels, to);
            for_vectors(w.channels, [=](Int i, Int n) { store(to + i, load(from + i, n)); });
        }
    }
};

// A dense [channels, width] tensor from `start` on, as to[i * stride + channel]. `room` holds one of its rows.
INLINE void read_columns(float* to, Int stride, const Tensor& from, Int start, Int channels, Int width, float* room) {
    memset(to, 0, width * stride * sizeof(float));
    for (Int c = 0; from && c < channels; c++) {
        const float* values = from.read((start + c) * width, width, room);
        for (Int i = 0; i < width; i++) to[i * stride + c] = values[i];
    }
}
