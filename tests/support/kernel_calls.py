"""A call of each Triton launcher, and one more for each kernel that its first call does not reach."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from kernel_backends import find


@dataclass(frozen=True)
class Operands:
    """Small sizes are no multiple of a block, and large ones are those of models. A batch comes first."""

    batch: int
    is_large: bool
    dtype: torch.dtype
    device: str

    def __call__(self, *shape):
        """Values that every dtype holds exactly. A pair is a small and a large size."""
        values = torch.randint(-64, 65, [*map(self.size, shape)], device=self.device, dtype=torch.int8)
        return values.to(self.dtype).div_(64)

    def size(self, sizes):
        return sizes[self.is_large] if isinstance(sizes, tuple) else sizes

    def items(self, *shape):
        return self(self.batch, *shape)

    def below(self, bound, *shape):
        return torch.randint(self.size(bound), [*map(self.size, shape)], device=self.device)

    def image(self, channels, side=(3, 28)):
        return self.items(side, side, channels).permute(0, 3, 1, 2)

    def heads(self, count, length, size):
        return self.items(length, count, size).transpose(1, 2)

    def batch_norm(self, channels):
        return self(channels), self(channels).abs(), self(channels), self(channels), 0.1


class Call(NamedTuple):
    name: str
    arguments: tuple
    knobs: dict

    def __call__(self, suffix=""):
        return find(self.name, suffix)(*self.arguments, **self.knobs)


ROW, TOKENS, HEAD, CHANNELS = (20, 5120), (3, 1024), (12, 128), (24, 384)


def _rows(o, count=1):
    return [o.items(TOKENS, ROW) for _ in range(count)]


def _tables(o):
    return o(TOKENS, HEAD), o(TOKENS, HEAD)


def _linear(o, count, depth, method, transposed=False):
    width = (48, 8192)
    weight = o(depth, width).T if transposed else o(width, depth)
    residual = o.items(count, width if transposed else (24, 4096))
    return o.items(count, depth), weight, o(width), "silu", residual, None, not transposed, o(depth), 1e-5, method


def _attention(o, length, keys, size=HEAD):
    return o.heads(2, length, size), o.heads(1, keys, size), o.heads(1, keys, size)


def _conv(o, taps, groups, method, channels=CHANNELS):
    filters = o(CHANNELS, taps, taps, o.size(channels) // groups).permute(0, 3, 1, 2)
    after = *o.batch_norm(CHANNELS), o.image(CHANNELS), "silu"
    return o.image(channels), filters, o(CHANNELS), 1, (taps // 2,) * 4, 1, groups, *after, method


def _gated_conv(o):
    *arguments, method = _conv(o, 1, 1, {"method": 2})
    return *arguments, None, o.items(CHANNELS, 1, 1), method


def _windows(o):
    """Each image is two windows."""
    tokens = (6, 49)
    heads = [o(2 * o.batch, tokens, (1, 3), (12, 32)).transpose(1, 2) for _ in range(3)]
    return *heads, o((1, 3), tokens, tokens)


def _selective_scan(o):
    channels, size = (2, 1536), (3, 16)
    x, step = (o.items(channels, TOKENS).mT for _ in range(2))
    b, c = (o.items(TOKENS, size) for _ in range(2))
    return x, step, -o(channels, size).abs(), b, c, o(channels), o.items(TOKENS, channels), o(channels), None, True


def _chunked_scan(o):
    length, heads = (19, 1024), (1, 64)
    b, c = (o.items(length, 1, HEAD) for _ in range(2))
    x, step = o.items(length, heads, (5, 64)), o.items(length, heads)
    return x, step, -o(heads).abs(), b, c, o(heads), o(heads), None, True


def _delta_rule(o, length):
    heads = (1, 16)
    q, k, v = (o.items(length, heads, HEAD) for _ in range(3))
    return q, k, v, -o.items(length, heads).abs(), o.items(length, heads).abs(), None, 0.25, 1e-6


def _experts(o):
    tokens, chosen, count, inner, width = o.batch * o.size((1, 512)), (2, 8), (3, 64), (5, 768), (6, 2048)
    weights = o(count, inner, width), o(count, inner, width), o(count, width, inner)
    return o(tokens, width), o.below(count, tokens, chosen), o(tokens, chosen), *weights, "silu"


def _mlp(o):
    width, hidden = (24, 96), (40, 384)
    x, residual = (o.items((5, 3136), width) for _ in range(2))
    layers = o(hidden, width), o(hidden), o(width, hidden), o(width)
    return x, *layers, "gelu", o(width), residual, o(width), o(width), 1e-5, {"method": 1}


def _gathered_scores(o):
    queries, keys, entries = (5, 512), (7, 512), (9, 512)
    by_query, by_key = o.items(queries, entries), o.items(keys, entries)
    return by_query, o.below(entries, queries, keys), by_key, o.below(entries, keys, queries)


def _cross_entropy(o, reduction):
    return o.items((21, 50257)), o.below((21, 50257), o.batch), -100, reduction


CALLS = {
    "rms_norm.rms_norm": lambda o: (*_rows(o), o(ROW), 1e-6),
    "rms_norm.add_rms_norm": lambda o: (*_rows(o, 2), o(ROW), 1e-6, 1.0),
    "post_norm.post_norm": lambda o: (*_rows(o, 2), o(ROW), o(ROW), 1e-6, 1.0),
    "gated_rms_norm.gated_rms_norm": lambda o: (*_rows(o, 2), o(ROW), "silu", 1e-6),
    "layer_norm.layer_norm": lambda o: (*_rows(o), o(ROW), o(ROW), 1e-5),
    "layer_norm.add_layer_norm": lambda o: (*_rows(o, 2), o(ROW), o(ROW), 1e-5, False),
    "modulation.scale_add": lambda o: (o.image(CHANNELS, (2, 28)), o.items(CHANNELS, 1, 1), None, "relu"),
    "modulation.adaptive_layer_norm": lambda o: (*_rows(o), o.items(1, ROW), o.items(1, ROW), 1.0, 1e-6),
    "modulation.add_adaptive_layer_norm": lambda o: (*_rows(o, 3), o(ROW), o(ROW), 1.0, 1e-6),
    "gated.gated": lambda o: (*_rows(o, 2), "gelu_tanh"),
    "pointwise.pointwise": lambda o: ("tanh(b) * softplus(a + 0.5) - c", *_rows(o), o(ROW), o.items(TOKENS, 1)),
    "softmax.softmax": lambda o: (*_rows(o), 0.5, o(ROW), o(TOKENS, ROW) > 0.5, -1e4),
    "rope.rope": lambda o: (o.heads((2, 16), TOKENS, HEAD), *_tables(o)),
    "rope.rms_norm_rope": lambda o: (o.heads((2, 16), TOKENS, HEAD), o(HEAD), 1e-6, 0.0, *_tables(o), True),
    "cross_entropy.cross_entropy": lambda o: _cross_entropy(o, "none"),
    "cross_entropy.cross_entropy summed": lambda o: _cross_entropy(o, "sum"),
    "linear.linear one row": lambda o: _linear(o, 1, (20, 2056), {"method": 1}),
    "linear.linear few rows": lambda o: _linear(o, 3, (48, 2048), {"method": 1}),
    "linear.linear tiles": lambda o: _linear(o, TOKENS, (20, 1024), {"method": 2}, transposed=True),
    "linear.linear library": lambda o: _linear(o, TOKENS, (20, 4096), {"method": 3}),
    "linear.linear bulk": lambda o: _linear(o, TOKENS, (24, 1024), {"method": 4}),
    "linear.linear split": lambda o: _linear(o, (3, 16), (192, 8192), {"method": 5}),
    "mlp.mlp": _mlp,
    "attention.attention": lambda o: (
        *_attention(o, TOKENS, (5, 1024)), o.items(1, TOKENS, (5, 1024)), False, 0.5, 9.0
    ),
    "attention.attention step": lambda o: (*_attention(o, 1, (70, 131072)), o.items(1, 1, (70, 131072)) > -0.5),
    "attention.attention prompt": lambda o: (*_attention(o, TOKENS, TOKENS, (24, 128)), None, True, {"method": 3}),
    "gathered_scores.gathered_scores": _gathered_scores,
    "window_attention.window_attention": lambda o: (*_windows(o), o(2, 1, (6, 49), (6, 49))),
    "shifted_windows.shifted_windows": lambda o: (
        *_windows(o), o.size(((2, 6, 2, 3, 1, 1), (7, 14, 7, 7, 3, 3))), None, None, -100.0
    ),
    "selective_scan.selective_scan": _selective_scan,
    "chunked_scan.chunked_scan": _chunked_scan,
    "gated_delta_rule.gated_delta_rule": lambda o: _delta_rule(o, (9, 1024)),
    "gated_delta_rule.gated_delta_rule step": lambda o: _delta_rule(o, 1),
    "decayed_average.decayed_average": lambda o: (*_rows(o, 2), o(ROW), o(ROW), None, None, None, True),
    "causal_conv.causal_conv": lambda o: (_rows(o)[0].mT, o(ROW, 1, 4), o(ROW), "silu", True),
    "conv_step.conv_step": lambda o: (o.items(ROW, 4), o.items(ROW, 1), o(ROW, 1, 4), o(ROW), "silu"),
    "routing.routing": lambda o: (o.items(TOKENS, (5, 64)), o.size((2, 8)), True),
    "sigmoid_routing.sigmoid_routing": lambda o: (
        o.items((9, 256)), o((9, 256)), *o.size(((2, 3, 2), (8, 8, 4))), True, 1e-20, 2.5
    ),
    "experts.experts": _experts,
    "conv.conv": lambda o: _conv(o, 3, 1, {"method": 2}),
    "conv.conv gated": _gated_conv,
    "conv.conv depthwise": lambda o: _conv(o, 3, o.size(CHANNELS), {"method": 2}),
    "conv.conv boxes": lambda o: _conv(o, 3, 1, {"method": 4}),
    "conv.conv grouped": lambda o: _conv(o, 3, 3, {"method": 4}),
    "conv.conv stem": lambda o: _conv(o, 3, 1, {"method": 4}, channels=3),
    "conv.conv_moments": lambda o: (
        o.image(CHANNELS, (2, 32)), o(CHANNELS, CHANNELS, 3, 3), 4, o(CHANNELS), 1, (1, 1, 1, 1), None, 2, {"method": 4}
    ),
    "conv.batch_norm": lambda o: (o.image(CHANNELS), *o.batch_norm(CHANNELS), o.image(CHANNELS), "silu"),
    "joined_norm.joined_norm": lambda o: ([o.image(CHANNELS), o.image((8, 32))], *o.batch_norm((32, 416)), "relu"),
    "group_norm.group_norm": lambda o: (o.items(CHANNELS, (5, 4096)), 4, o(CHANNELS), o(CHANNELS), 1e-5, "silu"),
    "pooling.max_pool": lambda o: (o.image(CHANNELS), 3, 2, 1),
    "pooling.avg_pool": lambda o: (o.image(CHANNELS), 3, 2, 1),
    "pooling.adaptive_avg_pool": lambda o: (o.image(CHANNELS), 1, 1),
    "copies.concatenate": lambda o: ([o.image(CHANNELS), o.image((5, 32))], 1),
}  # fmt: skip
"""By the launcher's name and a label. A dict after the arguments holds knobs."""


def sample_call(row, batch=3, dtype=torch.float16, device="cpu", is_large=False):
    torch.manual_seed(0)
    *arguments, last = CALLS[row](Operands(batch, is_large, dtype, device))
    name = row.partition(" ")[0]
    return Call(name, tuple(arguments), last) if isinstance(last, dict) else Call(name, (*arguments, last), {})
