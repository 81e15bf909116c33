"""What makes two calls of one kind, so that one graph serves both, and what a call has changed."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from ._facts import is_ordinary
from ._values import as_text, holds_objects


def signature(value: Any, tensors: dict[int, torch.Tensor]) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor) and is_ordinary(value):
        tensors[id(value)] = value
        return list(tensors).index(id(value)), value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, dict):
        return type(value), *((name, signature(item, tensors)) for name, item in value.items())
    if isinstance(value, tuple | list):
        return type(value), *(signature(item, tensors) for item in value)
    return type(value), None if isinstance(value, torch.Tensor) or holds_objects(value) else as_text(value)


def contents(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Differs once a list or a dict among the arguments has been changed."""
    tensors: dict[int, torch.Tensor] = {}
    return signature((args, kwargs), tensors), tuple(tensors)


def is_padding(tensor: torch.Tensor) -> bool:
    """Whether it could be a mask that hides some of a batch's tokens."""
    return tensor.ndim == 2 and bool((tensor == 0).any() & ((tensor == 0) | (tensor == 1)).all())


def modes() -> Hashable:
    """The global settings that choose among kernels."""
    backends: Any = torch.backends
    precision = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision
    return torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled(), precision


def untouched(tensors: list[torch.Tensor]) -> Callable[[], bool]:
    """Versions miss what a kernel writes, and values miss a write of the same value, so both are compared."""
    tensors = [tensor for tensor in tensors if is_ordinary(tensor)]
    versions = [(tensor, tensor._version) for tensor in tensors if not tensor.is_inference()]
    values = [(tensor, tensor.clone()) for tensor in tensors if not isinstance(tensor, nn.Parameter)]
    return lambda: (
        all(tensor._version == version for tensor, version in versions)
        and all(
            now.shape == was.shape and bool(((now == was) | ((now != now) & (was != was))).all()) for now, was in values
        )
    )
