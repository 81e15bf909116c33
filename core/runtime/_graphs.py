"""Replays a model's whole call as a CUDA graph: one graph for each kind of call, in a bounded cache."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ._capture import Capture
from ._conditions import obstacle
from ._facts import Survey, is_ordinary
from ._patch import Patch
from ._rehearsal import ONLY_MOVED, Rehearsal
from ._runtime import stand_ins
from ._stand_in import StandIn
from ._tally import Tally
from ._values import as_text, copied, holds_objects, tensors_in
from ._watch import has_changed, watch

MOST_GRAPHS = 8
_MOST_KINDS = 1024
_CHANGES_STATE = "the call changes its arguments or the model"
_STALE = "the model has changed"
_UNPROVEN = "the mask or other data is not like that of the captured call"

# CUDA allows one capture at a time, so all packages in a process share the lock.
_capturing = vars(torch.cuda.graphs).setdefault("_one_capture_at_a_time", threading.RLock())


@dataclass
class _Kind:
    calls: int = 0
    refusal: str | None = None


@dataclass(frozen=True)
class Bare:
    """A graph for a caller that fills its inputs, and has used its result before the next replay."""

    kwargs: dict[str, Any]
    replay: Callable[[], Any]
    is_stale: Callable[[], bool]


class Graphs:
    def __init__(self, model: nn.Module, tally: Tally, step: Callable[..., Any]) -> None:
        self._model, self._tally, self._step = model, tally, step
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._kinds: OrderedDict[Hashable, _Kind] = OrderedDict()
        self._mixed: set[Hashable] = set()
        """The kinds whose proof has failed. Only their calls pay for a look at the padding before the replay."""
        self._watcher: Callable[[], bool | None] = lambda: True
        self._lock = threading.RLock()
        self._replayed: Hashable = None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, reason = self.attempt(args, kwargs)
        if reason is None:
            return result
        self._tally.whole_calls[reason] += 1
        return self._step(*args, **kwargs)

    def attempt(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], prepare: Callable[[], None] = lambda: None
    ) -> tuple[Any, str | None]:
        """The result of a replay or of a call that is captured, or else the reason that the call is still to run.

        `prepare` runs before either.
        """
        inputs: dict[int, torch.Tensor] = {}
        key: Hashable = _signature((args, kwargs), inputs), _modes()
        with self._lock:
            self._replayed = None
            if self._mixed and key in self._mixed and any(padded := tuple(map(_is_padding, inputs.values()))):
                key = key, padded
            if graph := self._graphs.get(key):
                self._graphs.move_to_end(key)
                prepare()
                result, reason = graph.replay(list(inputs.values()), self._watcher, self._tally)
                if reason is None:
                    self._replayed = key
                    return result, None
                if reason == _UNPROVEN:
                    self._mixed.add(key)
            else:
                reason = _unfit((args, kwargs), list(inputs.values()))
            if self._graphs and has_changed(self._watcher):
                self._graphs.clear()
                self._kinds.clear()
                self._mixed.clear()
            if reason is None:
                kind = self._kinds[key] = self._kinds.pop(key, _Kind())
                if len(self._kinds) > _MOST_KINDS:
                    self._kinds.popitem(last=False)
                kind.calls += 1
                # At the 2nd call, then the 4th and so on: shapes that come once or push each other out cost little.
                if kind.refusal is None and kind.calls > 1 and kind.calls.bit_count() == 1:
                    reason = self._obstacle()
                    if reason is None:
                        prepare()
                        return self._run_and_capture(key, kind, args, kwargs), None
                reason = reason or kind.refusal or "not captured yet"
        return None, reason

    def latest(self) -> Bare | None:
        """The graph that has just been replayed, unless each of its replays needs a proof."""
        graph = self._graphs.get(self._replayed)
        return graph.bare(self._watcher, self._tally) if graph else None

    def _obstacle(self) -> str | None:
        modules = dict(self._model.named_modules())
        if any(module.training for module in modules.values()):
            return "the model is in training mode"
        if any(weight.device.type != Capture.DEVICE for weight in (*self._model.parameters(), *self._model.buffers())):
            return "some weights are not on the GPU"
        return obstacle(modules, allowed=(StandIn,))

    def _held(self) -> list[torch.Tensor]:
        return [tensor for module in self._model.modules() for tensor in tensors_in(vars(module))]

    def _watch(self) -> None:
        for stand_in in stand_ins(self._model):
            if isinstance(stand_in, Patch):
                stand_in.review()
        differs = watch(Survey(self._model), everything=True)
        # A kernel takes a number on the host by value, so the graph would keep the old one.
        is_host_untouched = _untouched(_on_host(self._held()))
        self._watcher = lambda: differs() or not is_host_untouched()

    def _run_and_capture(self, key: Hashable, kind: _Kind, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The caller's own call shows whether it is safe to run it again, which capturing does."""
        if has_changed(self._watcher):
            self._watch()
        held = self._held()
        is_untouched = _untouched([*tensors_in((args, kwargs)), *held])
        before = _contents(args, kwargs)
        result = self._step(*args, **kwargs)
        if not is_untouched() or _contents(args, kwargs) != before or has_changed(self._watcher):
            kind.refusal = _CHANGES_STATE
        else:
            if len(self._graphs) == MOST_GRAPHS:
                self._graphs.popitem(last=False)
            try:
                self._graphs[key] = _Graph(self._step, args, kwargs, held, self._tally)
            except Exception as error:
                kind.refusal = f"capture raised {first_line(error)}"
        self._tally.whole_calls[kind.refusal or "captured"] += 1
        return result


class _Graph:
    def __init__(
        self,
        step: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        held: list[torch.Tensor],
        tally: Tally,
    ) -> None:
        # A replay starts before the model is checked, so the memory that it reads must outlive the weights.
        self._held = [tensor.untyped_storage() for tensor in held if is_ordinary(tensor)]
        inputs: dict[int, torch.Tensor] = {}
        with torch.inference_mode(False), torch.no_grad():  # Only ordinary tensors count their changes.
            args, kwargs = copied((args, kwargs))
            _signature((args, kwargs), inputs)
            self._inputs, self._kwargs = list(inputs.values()), kwargs
            (device,) = _gpus(self._inputs)
            self._twins = [(host, host.to(device)) for host in _on_host(self._inputs)]
        is_untouched = _untouched(self._inputs)
        rehearsal = self._rehearsal = Rehearsal(device, self._twins)

        def warm_up() -> None:
            step(*args, **kwargs)
            if rehearsal.unmoved:  # As in a compiled model, where nothing sees what becomes of it.
                raise RuntimeError(ONLY_MOVED)

        def captured() -> tuple[Any, list[torch.Tensor]]:
            rehearsal.begin_capture()
            result, answers = step(*args, **kwargs), rehearsal.answers
            return result, [torch.stack(answers).all()] if len(answers) > 1 else answers

        self._capture = Capture(device)
        with _capturing:
            tally.rehearsal = rehearsal
            try:
                self._result, self._flags = self._capture.record(warm_up, captured)
            finally:
                tally.rehearsal = None
        if not is_untouched():
            raise RuntimeError(_CHANGES_STATE)
        copied(self._result)  # A result that cannot be copied is refused now, not in a later call.
        self._masks = [(mask, mask.clone()) for mask in rehearsal.masks.values()]

    def replay(
        self, inputs: list[torch.Tensor], watcher: Callable[[], bool | None], tally: Tally
    ) -> tuple[Any, str | None]:
        """The result, or the reason that it cannot be used. The checks run while the GPU works."""
        self._capture.take_turn()
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        for host, twin in self._twins:
            twin.copy_(host)
        self._capture.replay()
        result = copied(self._result)
        flags = [*self._flags, *((mask == rehearsed).all() for mask, rehearsed in self._masks)]
        if has_changed(watcher):
            return None, _STALE
        if not all(flags):
            return None, _UNPROVEN
        self._count(tally)
        return result, None

    def bare(self, watcher: Callable[[], bool | None], tally: Tally) -> Bare | None:
        def replay() -> Any:
            self._capture.replay()
            self._count(tally)
            return self._result

        return None if self._flags or self._masks else Bare(self._kwargs, replay, lambda: has_changed(watcher))

    def _count(self, tally: Tally) -> None:
        tally.whole_calls["replayed"] += 1
        tally.served.update(self._rehearsal.served)
        for reason, calls in self._rehearsal.reasons.items():
            tally.fall_back(reason, calls)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _signature(value: Any, tensors: dict[int, torch.Tensor]) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor) and is_ordinary(value):
        tensors[id(value)] = value
        return list(tensors).index(id(value)), value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, dict):
        return type(value), *((name, _signature(item, tensors)) for name, item in value.items())
    if isinstance(value, tuple | list):
        return type(value), *(_signature(item, tensors) for item in value)
    return type(value), None if isinstance(value, torch.Tensor) or holds_objects(value) else as_text(value)


def _contents(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Differs once a list or a dict among the arguments has been changed."""
    tensors: dict[int, torch.Tensor] = {}
    return _signature((args, kwargs), tensors), tuple(tensors)


def _is_padding(tensor: torch.Tensor) -> bool:
    """Whether it could be a mask that hides some of a batch's tokens."""
    return tensor.ndim == 2 and bool((tensor == 0).any() & ((tensor == 0) | (tensor == 1)).all())


def _modes() -> Hashable:
    """The global settings that choose among kernels."""
    backends: Any = torch.backends
    precision = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision
    return torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled(), precision


def _unfit(arguments: Any, inputs: list[torch.Tensor]) -> str | None:
    if holds_objects(arguments) or not all(map(is_ordinary, tensors_in(arguments))):
        return "an argument is an object, such as a cache, that the call may change"
    return None if len(_gpus(inputs)) == 1 else "the inputs are not on one GPU"


def _gpus(tensors: list[torch.Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if tensor.device.type == Capture.DEVICE}


def _on_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.device.type != Capture.DEVICE]


def _untouched(tensors: list[torch.Tensor]) -> Callable[[], bool]:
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
