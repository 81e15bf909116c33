"""Finds a reference's weights in a separate class that was built from the same seed."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn


def counterparts(weights: Mapping[str, Tensor], rival: nn.Module) -> dict[str, Tensor]:
    """By name where name and shape agree. Otherwise by value: the same, transposed, or a part of a merged matrix."""
    named: dict[str, Tensor] = dict((*rival.named_parameters(), *rival.named_buffers()))
    found = {
        name: named[name] for name, weight in weights.items() if name in named and named[name].shape == weight.shape
    }
    spare = [tensor.data for name, tensor in named.items() if name not in found]
    spare += [value.data for part in rival.modules() for value in vars(part).values() if isinstance(value, Tensor)]
    taken: set[int] = set()
    for name, weight in weights.items():
        if name not in found:
            views = (view for tensor in spare for view in _views(tensor, weight) if view.data_ptr() not in taken)
            if (view := next((v for v in views if torch.equal(v.cpu(), weight.to(v.dtype))), None)) is not None:
                found[name] = view
                taken.add(view.data_ptr())
    return found


def _views(tensor: Tensor, like: Tensor) -> Iterator[Tensor]:
    if tensor.is_contiguous() and tensor.numel() == like.numel():
        yield tensor.view(like.shape)
    for whole in (tensor, tensor.T) if tensor.ndim == 2 else (tensor,):
        if whole.ndim == like.ndim > 0 and whole.shape[1:] == like.shape[1:] and like.numel():
            firsts = whole.as_strided(whole.shape[:1], whole.stride()[:1]).cpu()
            for start in (firsts == like.flatten()[0].to(whole.dtype)).nonzero().flatten().tolist():
                constant = like.min() == like.max()  # Equal values show no boundary, so assume equal parts.
                if start + len(like) <= len(whole) and not (constant and start % len(like)):
                    yield whole[start : start + len(like)]
