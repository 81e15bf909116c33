"""Carries the patches' decisions from an eager call into a CUDA graph, with what it takes to prove them later.

A capture cannot read a tensor, and Transformers hands its layers a full mask there where eager hands them None. So the
capture repeats the eager decisions. A replay stands only if each `serves` tensor came out true, and each such mask is
the one that the rehearsed inputs gave.
"""

import threading
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch._C import _has_storage
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from ._patch import Patch
from ._target import Target
from ._values import tensors_in

ONLY_MOVED = "an input on the host is not simply copied to the GPU"


class _Decision(NamedTuple):
    patch: Patch
    choice: Target | str
    absent: frozenset[int | str]
    """The positions and keywords of the arguments that were None."""


class Rehearsal:
    def __init__(self, device: torch.device, twins: Iterable[tuple[torch.Tensor, torch.Tensor]] = ()) -> None:
        """`twins` pairs each input on the host with its copy on the device."""
        self.device, self._thread = device, threading.get_ident()
        self._twins = {host.untyped_storage(): twin for host, twin in twins}
        self.unmoved = set(self._twins)
        self._seen: WeakSet[torch.UntypedStorage] = WeakSet()
        self._borrowed: set[torch.UntypedStorage] = set()
        self._residents: list[tuple[torch.Tensor, torch.device, torch.Tensor]] = []
        self._decisions: deque[_Decision] = deque()
        self.is_capturing = False
        self._branches: dict[Hashable, bool] = {}
        self._uniform: dict[Hashable, bool] = {}
        self.served: Counter[str] = Counter()
        self.reasons: Counter[str] = Counter()
        self.answers: list[torch.Tensor] = []
        self.masks: dict[int, torch.Tensor] = {}

    def is_mine(self) -> bool:
        """Other threads go on calling the model meanwhile."""
        return threading.get_ident() == self._thread

    def count(self, choice: Target | str) -> None:
        if self.is_capturing:
            counter, key = (self.served, choice.name) if isinstance(choice, Target) else (self.reasons, choice)
            counter[key] += 1

    def branch(self, condition: torch.Tensor, place: Hashable) -> bool:
        """For an `if` on a tensor. The capture goes the way that the eager call went, and each replay proves that."""
        if not self.is_capturing or place not in self._branches:
            self._branches[place] = bool(condition)
        else:
            self.answers.append(condition.bool().reshape(()) == self._branches[place])
        return self._branches[place]

    def is_uniform(self, tensor: torch.Tensor, place: Hashable) -> bool:
        """Whether each tensor that the eager call had at this place was all true or all false. It proves nothing."""
        if not self.is_capturing:
            is_uniform = tensor.count_nonzero().item() in (0, tensor.numel())
            self._uniform[place] = self._uniform.get(place, True) and is_uniform
        return self._uniform.get(place, False)

    def keep(self, tensors: list[torch.Tensor]) -> None:
        """Holds the memory that both calls read. A cache, as of DETR's positions, may drop it while the graph lives."""
        for storage in (tensor.untyped_storage() for tensor in tensors if _has_storage(tensor)):
            if not self.is_capturing:
                self._seen.add(storage)
            elif storage in self._seen:
                self._borrowed.add(storage)

    def is_host_input(self, value: Any) -> bool:
        """Or a view of one."""
        return isinstance(value, torch.Tensor) and _has_storage(value) and value.untyped_storage() in self._twins

    def twin(self, host: torch.Tensor) -> torch.Tensor:
        """The same view of the input's copy on the device, which is filled before each replay."""
        self.unmoved.discard(storage := host.untyped_storage())
        return self._twins[storage].as_strided(host.shape, host.stride(), host.storage_offset())

    def resident(self, host: torch.Tensor, device: torch.device) -> torch.Tensor:
        """`host.to(device)`. The capture, which cannot copy from the host, reads what the eager call has copied."""
        host = host.clone()  # Dense, as its copy will be.
        for known, place, copy in self._residents:
            is_alike = (known.dtype, known.stride(), place) == (host.dtype, host.stride(), device)
            if is_alike and torch.equal(known, host):
                return copy.clone()
        if self.is_capturing:
            raise RuntimeError("the host gives the GPU other values in each call")
        self._residents.append((host, device, copy := host.to(device)))
        return copy.clone()

    def call(self, patch: Patch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict[Any, Any](enumerate(args)) | kwargs
        if not self.is_capturing:
            choice = patch.choose(args, kwargs, bool)
            self._decisions.append(_Decision(patch, choice, frozenset(at for at in given if given[at] is None)))
        elif not self._decisions or self._decisions[0].patch is not patch:
            raise RuntimeError("the model calls its modules in another order under capture")
        else:
            _, choice, absent = self._decisions.popleft()
            masks = {at: given[at] for at in absent if isinstance(given.get(at), torch.Tensor)}
            bare_args = tuple(None if at in masks else value for at, value in enumerate(args))
            bare_kwargs = {name: None if name in masks else value for name, value in kwargs.items()}
            if isinstance(choice, Target):
                choice = self._confirm(patch, choice, bare_args, bare_kwargs)
            if isinstance(choice, Target):
                self.masks |= {id(mask): mask for mask in masks.values()}
                args, kwargs = bare_args, bare_kwargs
        self.count(choice)
        if not isinstance(choice, Target):
            return patch.original(*args, **kwargs)
        if choice.forward is choice.plain_forward or not hasattr(_get_current_function_mode(), "rehearsal"):
            return choice.forward(patch.module, *args, **kwargs)
        with _pop_mode_temporarily():  # Under the capture's mode, it would be compiled anew.
            self.keep(tensors := tensors_in((args, kwargs)))
            if any(map(self.is_host_input, tensors)):
                raise RuntimeError(ONLY_MOVED)
            return choice.forward(patch.module, *args, **kwargs)

    def _confirm(self, patch: Patch, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Target | str:
        if reason := target.check(args, kwargs):
            return f"{target.name}: under graph capture, {reason}"
        answer = target.serves is None or target.serves(patch.module, *args, **kwargs)
        if isinstance(answer, torch.Tensor):
            self.answers.append(answer)
        elif not answer:
            return f"{target.name}: under graph capture, serves() declined the call"
        return target
