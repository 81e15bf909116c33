"""Attention in float64, and operands and masks to give it."""

import torch
import torch.nn.functional as F


def exact(q, k, v, mask=None, causal=False, scale=None):
    if mask is not None:
        mask = torch.where(mask, 0.0, -torch.inf) if mask.dtype is torch.bool else mask
        mask = mask.double().expand(*q.shape[:3], k.shape[2])
        if causal:
            mask, causal = mask.masked_fill(torch.ones(mask.shape[2:], dtype=torch.bool).triu(1), -torch.inf), False
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        operands = (q.double(), k.double(), v.double(), mask)
        return F.scaled_dot_product_attention(*operands, is_causal=causal, scale=scale, enable_gqa=True)


def heads(count, length, size, dtype=torch.float32, batch=2):
    """Cut from a merged projection, whose other values are NaN."""
    whole = torch.full((batch, length + 1, count + 1, size + 1), torch.nan, dtype=dtype)
    return whole[:, :-1, :-1, :-1].copy_(torch.randn(batch, length, count, size)).transpose(1, 2)


MASKS = {
    "none": lambda count, length, keys: None,
    "padding": lambda count, length, keys: torch.arange(keys) >= torch.tensor([0, keys // 2]).view(2, 1, 1, 1),
    "window": lambda count, length, keys: torch.ones(length, keys, dtype=torch.bool).triu(-9).tril(9),
    "whole queries": lambda count, length, keys: torch.rand(length, 1) > 0.3,
    "bias": lambda count, length, keys: torch.randn(count, keys, length).mT,
}
