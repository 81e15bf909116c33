"""Plain values as stable text, and the tensors inside arguments and results."""

import copy
import enum
import math
from typing import Any

import torch

Fact = bool | int | float | str | None

_SCALARS = (type(None), bool, int, float, complex, str, bytes, slice, range, enum.Enum, torch.dtype, torch.device)
_SEQUENCES = (tuple, list, set, frozenset)


def is_plain(value: Any, depth: int = 6) -> bool:
    """Whether its text says all that there is to know of it."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, _SEQUENCES):
        return depth > 0 and all(is_plain(item, depth - 1) for item in value)
    return isinstance(value, _SCALARS) or (type(value).__module__ == "numpy" and not getattr(value, "ndim", 1))


def as_text(value: Any) -> str:
    """Like `repr`, but alike in every process, and for a list and the tuple that it was before it went through JSON."""
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{as_text(key)}: {as_text(item)}" for key, item in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(as_text, value))) + "}"
    if isinstance(value, tuple | list):
        return "[" + ", ".join(map(as_text, value)) + "]"
    return value.type if isinstance(value, torch.device) else repr(value)


def as_fact(value: Any) -> Fact:
    """A plain value as one that JSON keeps."""
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    return as_text(value)


def tensors_in(value: Any, depth: int = 6) -> list[torch.Tensor]:
    """Looks inside containers and objects such as caches, but not inside modules."""
    if isinstance(value, torch.Tensor):
        return [value]
    if not depth or isinstance(value, _SCALARS) or callable(value):
        return []
    if not isinstance(value, tuple | list):
        value = list((value if isinstance(value, dict) else getattr(value, "__dict__", {})).values())
    return [tensor for item in value for tensor in tensors_in(item, depth - 1)]


def holds_objects(value: Any) -> bool:
    """Whether there is more to it than tensors and plain values: a cache, say, which the call may change."""
    if isinstance(value, tuple | list | dict):
        return any(map(holds_objects, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, torch.Tensor) and not is_plain(value)


def copied(value: Any) -> Any:
    """A deep copy, in which a view takes only the memory that it shows."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    copies: dict[int, torch.Tensor] = {}
    batches: dict[Any, list[torch.Tensor]] = {}
    for key, tensor in {id(tensor): tensor for tensor in tensors_in(value)}.items():
        if type(tensor) is torch.Tensor and tensor.layout is torch.strided and tensor.is_contiguous():
            copies[key] = torch.empty_like(tensor)
            batches.setdefault((tensor.dtype, tensor.device), []).append(tensor)
        else:
            copies[key] = tensor.clone()
    for batch in batches.values():  # On a GPU, all the keys and values of a cache take one launch.
        torch._foreach_copy_([copies[id(tensor)] for tensor in batch], batch)
    return copy.deepcopy(value, copies)
