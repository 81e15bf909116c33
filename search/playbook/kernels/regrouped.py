"""Masks for attention scores that the model regroups on the way, as by image and window."""

import math
from collections.abc import Sequence

import torch


def regrouped(mask: torch.Tensor, groups: Sequence[int], q: torch.Tensor) -> torch.Tensor:
    """A mask of scores whose leading sizes were reshaped to `groups`, for scores with the leading sizes of q."""
    known = math.prod([size for size in groups if size != -1])
    sizes = [math.prod(q.shape[:-2]) // known if size == -1 else size for size in groups]
    last = torch.atleast_2d(mask).shape[-2:]
    return mask.expand(*sizes, *last).reshape(*q.shape[:-2], *last)
