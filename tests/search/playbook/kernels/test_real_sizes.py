"""The default knobs at sizes of well-known models, where a tile strains a card's registers or shared memory."""

import pytest
import torch
from imagined_cards import compiled_on
from kernel_backends import find


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def masked_attention(size, length, keys):
    q, k = (meta(2, count, 16, size).transpose(1, 2) for count in (length, keys))
    find("attention.attention")(q, k, k, meta(2, 1, length, keys))


def mamba_2(size, dtype):
    x, shared = meta(1, 1024, 128, 64, dtype=dtype), meta(1, 1024, 1, size, dtype=dtype)
    find("chunked_scan.chunked_scan")(x, x[..., 0], x[0, 0, :, 0], shared, shared, x[0, 0, :, 0])


def swin(side):
    heads, bias = meta(256, 4, side**2, 32), meta(4, side**2, side**2)
    find("shifted_windows.shifted_windows")(heads, heads, heads, bias, (2 * side, 2 * side, side, side, 1, 1))


def image_decoder():
    x, filters = meta(4, 512, 512, 128).movedim(3, 1), meta(128, 3, 3, 128).movedim(3, 1)
    find("conv.conv")(x, filters, padding=(1, 1, 1, 1))


def convnext(width):
    x, up, down = meta(25088, width), meta(4 * width, width), meta(width, 4 * width)
    find("mlp.mlp")(x, up, None, down, None, "gelu", x[0], x, x[0], x[0], 1e-6)


def vocabulary():
    logits = meta(2, 50257, dtype=torch.float32)
    find("softmax.softmax")(logits)
    find("layer_norm.add_layer_norm")(logits, logits, None, None, 1e-5)


CASES = {
    "heads of 72": (86, 50, masked_attention, 72, 729, 729),
    "a mask of an odd width": (90, 200, masked_attention, 128, 1023, 1023),
    "heads of 256": (86, 0, masked_attention, 256, 1024, 1024),
    "a state of 64": (86, 100, mamba_2, 64, torch.bfloat16),
    "a state of 256 in float32": (90, 700, mamba_2, 256, torch.float32),
    "windows of 12 by 12": (86, 0, swin, 12),
    "a large image": (120, 100, image_decoder),
    "the widest MLP": (120, 100, convnext, 256),
    "rows longer than a block": (90, 0, vocabulary),
}
"""A compute capability, the bytes that a thread may spill, and a call."""


@pytest.mark.parametrize("case", CASES)
def test_the_chosen_tile_fits_the_card(case):
    capability, allowed, call, *sizes = CASES[case]
    assert max(kernel.spilled_bytes for kernel in compiled_on(capability, lambda: call(*sizes))) <= allowed
