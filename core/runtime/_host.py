"""Spares a call its copies from the host, which a CUDA graph cannot hold."""

from typing import Any

import torch
from torch import Tensor

from ._rehearsal import ONLY_MOVED, Rehearsal
from ._values import tensors_in

_MAKERS = (torch.tensor, torch.as_tensor)
_MOVES = (Tensor.to, Tensor.type_as, Tensor.cuda)
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_READ_NO_VALUES = ("__get__", "__len__", "dim", "size", "stride", "numel", "is_contiguous", "is_floating_point")


class Scalars:
    """Transformers makes masks and caches with `torch.tensor(number)` on the GPU. A kernel can write that number."""

    def __init__(self) -> None:
        self._scalars: dict[int, Tensor] = {}

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is torch.tensor and len(args) == 1 and type(args[0]) in (bool, int, float):
            # Unlike `full`, it takes a number beyond its dtype.
            rounded: Any = function(args[0], dtype=kwargs.get("dtype"), device="cpu").tolist()
            scalar = torch.full((), rounded, **kwargs)
            self._scalars[id(scalar)] = scalar
            return scalar
        if self.is_move(function, args, kwargs):
            return torch.full((), args[0].item(), dtype=args[0].dtype, device=args[1])
        return function(*args, **kwargs)

    def is_move(self, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        is_move = function is Tensor.to and len(args) == 2 and not kwargs and isinstance(args[1], torch.device)
        return is_move and id(args[0]) in self._scalars and args[0].is_cpu and args[1].type != "cpu"


class Tables:
    """What the host makes from sizes and settings alone, which a graph's guards fix, is copied before the capture."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._rehearsal, self._scalars = rehearsal, Scalars()
        self._made: dict[int, Tensor] = {}
        self._is_closed = True
        """Whether the call has itself made all the data on the host that it has read so far."""
        self._random_state = torch.get_rng_state()

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = tensors_in((args, kwargs))
        self._rehearsal.keep(given)
        if any(map(self._rehearsal.is_host_input, given)):
            return self._on_input(function, args, kwargs, given)
        if len({tensor.is_cpu for tensor in given}) > 1 and self._has_drawn():
            raise RuntimeError("the host may give the GPU a random number")
        is_own = all(id(tensor) in self._made for tensor in given if tensor.is_cpu)
        self._is_closed &= is_own and kwargs.get("generator") is None and not _has_array(*args, *kwargs.values())
        result = self._without_copies(function, args, kwargs)
        if self._is_closed and (made := [tensor for tensor in tensors_in(result) if tensor.is_cpu]):
            self._is_closed = all(tensor.is_cpu for tensor in given)
            self._made |= {id(tensor): tensor for tensor in made}
        return result

    def _on_input(self, function: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        """An input on the host, such as a timestep, differs in each call. It may be viewed and moved, but not read."""
        if self._rehearsal.is_host_input(given[0]) and (like := _destination(function, args, kwargs)) is not None:
            return self._rehearsal.twin(given[0]).to(like, copy=True)
        if len(given) == 1:
            result = function(*args, **kwargs)
            is_view = self._rehearsal.is_host_input(result) and result.dtype is given[0].dtype
            if is_view or function.__name__ in _READ_NO_VALUES:
                return result
        raise RuntimeError(ONLY_MOVED)

    def _without_copies(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_list = function in _MAKERS and len(args) == 1 and _is_numbers(args[0])
        if is_list and _is_away(kwargs.get("device")) and self._is_settled():
            host = function(args[0], **kwargs | {"device": "cpu"})
            return self._rehearsal.resident(host, torch.device(kwargs["device"]))
        if function in _INDEXING and not args[0].is_cpu:
            index = args[1] if type(args[1]) is tuple else (args[1],)
            parts = [self._index(part, args[0].device) for part in index]
            written = [_for_places(args[0], parts, value) for value in args[2:]]
            if any(new is not old for new, old in zip((*parts, *written), (*index, *args[2:]), strict=True)):
                return function(args[0], tuple(parts), *written)
        if function in _MOVES and self._is_constant(args[0]) and not self._scalars.is_move(function, args, kwargs):
            like = _destination(function, args, kwargs)
            if like is not None:
                return self._rehearsal.resident(args[0].to(like.dtype), like.device)
        return self._scalars.call(function, args, kwargs)

    def _index(self, part: Any, device: torch.device) -> Any:
        if type(part) is list and part and all(type(item) is int for item in part) and self._is_settled():
            return self._rehearsal.resident(torch.tensor(part, device="cpu"), device)
        is_places = isinstance(part, Tensor) and part.dtype is torch.int64 and part.ndim and self._is_constant(part)
        return self._rehearsal.resident(part, device) if is_places else part

    def _is_constant(self, tensor: Tensor) -> bool:
        return id(tensor) in self._made and self._is_settled()

    def _is_settled(self) -> bool:
        """Whether the host has so far read nothing that may differ in the next call. A list may come from any of it."""
        return self._is_closed and not self._has_drawn()

    def _has_drawn(self) -> bool:
        return not torch.equal(torch.get_rng_state(), self._random_state)


def _destination(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """If the call is a plain copy to a device, an empty tensor like its result."""
    if function not in _MOVES or "memory_format" in kwargs:
        return None
    like = function(args[0].new_empty(0), *args[1:], **kwargs)
    return None if like.is_cpu else like


def _for_places(tensor: Tensor, index: list[Any], value: Any) -> Any:
    """A number that is written at a tensor of places would come from the host. Under a mask it does not."""
    has_places = {part.dtype for part in index if isinstance(part, Tensor)} == {torch.int64}
    return tensor.new_full((), value) if has_places and type(value) in (bool, int, float) else value


def _has_array(*values: Any) -> bool:
    """Of numpy's, whose values no guard watches."""
    return any(hasattr(type(value), "__array_interface__") and value.ndim for value in values)


def _is_numbers(data: Any) -> bool:
    is_list = type(data) in (list, tuple) and bool(data)
    return is_list and all(type(item) in (bool, int, float) or _is_numbers(item) for item in data)


def _is_away(device: Any) -> bool:
    return device is not None and torch.device(device).type != "cpu"
