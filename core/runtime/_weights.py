"""Lets targets lay out a module's weights, and puts the weights back as they were."""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn

from ._facts import is_ordinary, layout
from ._saving import as_before, hand_over, held_slice, pin
from ._target import Target

_HOOK = "moved weight "
_SHARED = (
    "{} shares its memory with another tensor or process, and so cannot be laid out anew:"
    " delete any alias, replaced weight, or earlier state dict or result that needs a gradient"
)
_TORN = "{} got its old strides back, so a tensor or process that shared its memory no longer follows it"


class _Move(NamedTuple):
    shape: torch.Size
    own_strides: tuple[int, ...]
    own_layout: str
    given_strides: tuple[int, ...]


class _SharedError(Exception):
    """Its argument names a weight whose memory is another's too. Moved, it would miss what is written there."""


class Weights:
    """Remembers weights by name, so that it holds for a copy of the module, and for weights that were replaced."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._moves: dict[str, _Move] = {}
        self._arranged: Any = None
        self._refusals: dict[str, str] = {}
        self._awaited: set[str] = set()
        """The weights that a target would move if they were not shared."""

    def own_layouts(self) -> dict[str, str]:
        """The layout facts of the moved weights, as they were before `prepare`."""
        return {f"layout:{name}": move.own_layout for name, _, move in self._moved()}

    def remark(self) -> str:
        """Why weights are copied on each call, if they are."""
        return _SHARED.format(min(self._awaited)) if self._awaited and not self._refusals else ""

    def watching(self, watcher: Callable[[], bool | None]) -> Callable[[], bool | None]:
        """A watcher that is also true once a weight that could not be moved can be."""
        if not self._awaited:
            return watcher
        tests = [test for name, test in self._sharing().items() if name in self._awaited]
        return lambda: watcher() or not all(test() for test in tests)

    def arrange(self, targets: Sequence[Target]) -> dict[str, str]:
        """Runs each `prepare`, unless nothing has moved since. Gives the targets that cannot be used, with reasons."""
        if not any(target.prepare for target in targets) and not self._moves:
            self._awaited, self._arranged = set(), None
            return {}
        names = [target.name for target in targets]
        if targets and (self._arranged != (names, self._places()) or self._is_released()):
            self._refusals, self._awaited, strides = {}, set(), {}
            is_alone = len(names) == 1 and self._arranged is not None and self._arranged[0] == names
            for target in reversed(targets):  # Where they disagree, the first target gets its way.
                if not is_alone:
                    self.restore(only_strides=True)
                try:
                    self._prepare(target)
                except _SharedError as shared:
                    self._awaited.add(str(shared))
                    if target.guards.get("needs_prepare", True):
                        self._refusals[target.name] = _SHARED.format(shared)
                except Exception as error:
                    self._refusals[target.name] = f"prepare raised {type(error).__name__}: {error}"
                strides[target.name] = [weight.stride() for weight in self._weights().values()]
            for name in names:
                if strides[name] != strides[names[0]]:
                    self._refusals.setdefault(name, f"{names[0]} needs the weights in another layout")
            self._arranged = names, self._places()
        return self._refusals

    def restore(self, only_strides: bool = False) -> bool:
        """Gives each moved weight its own storage and its old strides. Says whether there was one.

        A merged weight stays, and saves as before, if its memory is shared with other than a state dict.
        """
        count, done = len(self._moves), dict[int, bool]()
        shared = self._shared() if count else set()
        with self._editing():
            for name, weight, move in list(self._moved()):
                if not only_strides or move.own_strides != move.given_strides:
                    if id(weight) not in done:
                        done[id(weight)] = _move_back(name, weight, move, name in shared)
                    if done[id(weight)]:
                        del self._moves[name]
        left = [(self._module.get_submodule(name.rpartition(".")[0]), name) for name, _, _ in self._moved()]
        kept = {(module, _HOOK + name.rpartition(".")[2]) for module, name in left}
        for module in () if only_strides else self._module.modules():
            for key in [key for key in module._state_dict_hooks if str(key).startswith(_HOOK)]:
                if (module, key) not in kept:
                    del module._state_dict_hooks[key]
        return len(self._moves) < count

    def _prepare(self, target: Target) -> None:
        if target.prepare is None:
            return
        before = {name: (weight.data_ptr(), weight.stride()) for name, weight in self._weights().items()}
        own = {name: (weight.stride(), layout(weight)) for name, weight in self._weights().items()}
        own |= {name: (move.own_strides, move.own_layout) for name, _, move in self._moved()}
        shared = self._shared()
        kept = [(weight, weight.data) for weight in self._weights().values()] if shared else []
        try:
            with self._editing():
                target.prepare(self._module)
                now = self._weights()
                moved = [name for name, was in before.items() if name in now and was[0] != now[name].data_ptr()]
                if torn := [name for name in moved if name in shared]:
                    for weight, data in kept:
                        weight.data = data
                    raise _SharedError(torn[0])
                pin([now[name] for name in now.keys() & {*moved, *self._moves} - shared])
        finally:
            for name, weight in self._weights().items():
                if name in before and before[name] != (weight.data_ptr(), weight.stride()):
                    self._moves[name] = _Move(weight.shape, *own[name], weight.stride())
                    path, _, own_name = name.rpartition(".")
                    hooks: Any = self._module.get_submodule(path)._state_dict_hooks
                    hooks[_HOOK + own_name] = partial(as_before, own_name, own[name][0], weight.stride())

    def _shared(self) -> set[str]:
        return {name for name, is_shared in self._sharing().items() if is_shared()}

    def _sharing(self) -> dict[str, Callable[[], bool]]:
        """For each weight, a quick test of whether it is shared. A replaced neighbour looks like an alias of it."""
        weights = self._weights()
        own: dict[int, list[torch.Tensor]] = defaultdict(list)
        for weight in {id(weight): weight for weight in weights.values()}.values():
            own[weight.untyped_storage()._cdata].append(weight)
        users = {storage: 0 if _overlap(inside) else len(inside) for storage, inside in own.items()}
        tests: dict[str, Callable[[], bool]] = {}
        for name, weight in weights.items():
            storage = weight.untyped_storage()
            tests[name] = partial(
                _is_shared, weakref.ref(storage), users[storage._cdata], weight.data_ptr(), weight.nbytes
            )
        return tests

    def _is_released(self) -> bool:
        return bool(self._awaited) and not self._awaited <= self._shared()

    def _weights(self) -> dict[str, torch.Tensor]:
        parameters = self._module.named_parameters(remove_duplicate=False)
        buffers = self._module.named_buffers(remove_duplicate=False)
        return {name: weight for name, weight in (*parameters, *buffers) if is_ordinary(weight)}

    def _moved(self) -> Iterator[tuple[str, torch.Tensor, _Move]]:
        for name, weight in self._weights().items():
            if (move := self._moves.get(name)) and (move.shape, move.given_strides) == (weight.shape, weight.stride()):
                yield name, weight, move

    def _places(self) -> list[tuple[Any, ...]]:
        return [(id(weight), weight.data_ptr(), weight.stride()) for weight in self._weights().values()]

    @contextmanager
    def _editing(self) -> Iterator[None]:
        """A call under `inference_mode` must not leave the model with weights that can no longer be trained."""
        with torch.inference_mode(any(weight.is_inference() for weight in self._weights().values())), torch.no_grad():
            yield


def _is_shared(reference: Callable[[], Any], own_users: int, address: int, size: int) -> bool:
    """Whether a weight's storage has a user beyond the module's weights and its one Python object.

    The weight itself is not referred to, since `torch.utils.swap_tensors` refuses one that has a weak reference.
    """
    storage = reference()
    has_others = torch._C._storage_Use_Count(storage._cdata) > own_users + 1
    return has_others or _is_mapped(storage) or held_slice(storage, address, size) is not None


def _overlap(weights: list[torch.Tensor]) -> bool:
    """Whether two are tied by their memory. One with gaps counts by its start, since `prepare` may interleave."""
    spans = sorted((w.data_ptr(), w.nbytes if w.is_contiguous() else 1) for w in weights if w.numel())
    return any(start + size > later for (start, size), (later, _) in pairwise(spans))


def _move_back(name: str, weight: torch.Tensor, move: _Move, is_shared: bool) -> bool:
    """False if it stays."""
    if not _is_mapped(weight.untyped_storage()) and hand_over(weight, move.own_strides):
        return True
    if is_shared and move.own_strides == move.given_strides:
        return False
    if is_shared:
        warnings.warn(f"{__package__}: {_TORN.format(name)}", RuntimeWarning, stacklevel=2)
    if not hand_over(weight, move.own_strides):
        own = torch.empty_strided(move.shape, move.own_strides, dtype=weight.dtype, device=weight.device)
        weight.data = own.copy_(weight)
    return True


def _is_mapped(storage: torch.UntypedStorage) -> bool:
    """Into other processes. Torch says so of every storage on a GPU."""
    return storage.device.type == "cpu" and storage.is_shared()
