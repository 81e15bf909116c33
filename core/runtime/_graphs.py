"""Replays a model's whole call as a CUDA graph: one graph for each kind of call, in a bounded cache."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ._conditions import obstacle
from ._facts import Survey, is_ordinary
from ._graph import CHANGES_STATE, UNPROVEN, Bare, Graph, gpus, on_host
from ._patch import Patch
from ._runtime import stand_ins
from ._signatures import contents, is_padding, modes, signature, untouched
from ._stand_in import StandIn
from ._tally import Tally
from ._values import holds_objects, tensors_in
from ._watch import has_changed, watch

MOST_GRAPHS = 8
_MOST_KINDS = 1024


@dataclass
class _Kind:
    calls: int = 0
    refusal: str | None = None


class Graphs:
    def __init__(self, model: nn.Module, tally: Tally, step: Callable[..., Any]) -> None:
        self._model, self._tally, self._step = model, tally, step
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        self._kinds: OrderedDict[Hashable, _Kind] = OrderedDict()
        self._mixed: set[Hashable] = set()
        """The kinds whose proof has failed. Only their calls pay for a look at the padding before the replay."""
        self._watcher: Callable[[], bool | None] = lambda: True
        self._lock = threading.RLock()
        self._replayed: Hashable = None
        self.has_failed = False
        """Whether a call has turned out to be more than a graph can hold."""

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
        key: Hashable = signature((args, kwargs), inputs), modes()
        with self._lock:
            self._replayed = None
            if self._mixed and key in self._mixed and any(padded := tuple(map(is_padding, inputs.values()))):
                key = key, padded
            if graph := self._graphs.get(key):
                self._graphs.move_to_end(key)
                prepare()
                result, reason = graph.replay(list(inputs.values()), self._watcher, self._tally)
                if reason is None:
                    self._replayed = key
                    return result, None
                if reason == UNPROVEN:
                    self._mixed.add(key)
            else:
                reason = _unfit((args, kwargs), list(inputs.values()))
            if self._graphs and has_changed(self._watcher):
                self._graphs.clear()
                self._kinds.clear()
                self._mixed.clear()
                self._watcher = lambda: True  # The old one would keep a replaced module alive.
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
        if on_host([*self._model.parameters(), *self._model.buffers()]):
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
        is_host_untouched = untouched(on_host(self._held()))
        self._watcher = lambda: differs() or not is_host_untouched()

    def _run_and_capture(self, key: Hashable, kind: _Kind, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The caller's own call shows whether it is safe to run it again, which capturing does."""
        if has_changed(self._watcher):
            self._watch()
        held = self._held()
        is_untouched = untouched([*tensors_in((args, kwargs)), *held])
        before = contents(args, kwargs)
        result = self._step(*args, **kwargs)
        if not is_untouched() or contents(args, kwargs) != before or has_changed(self._watcher):
            kind.refusal = CHANGES_STATE
        else:
            if len(self._graphs) == MOST_GRAPHS:
                self._graphs.popitem(last=False)
            try:
                self._graphs[key] = Graph(self._step, args, kwargs, held, self._tally)
            except Exception as error:
                kind.refusal = f"capture raised {first_line(error)}"
        self.has_failed |= kind.refusal is not None
        self._tally.whole_calls[kind.refusal or "captured"] += 1
        return result


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _unfit(arguments: Any, inputs: list[torch.Tensor]) -> str | None:
    if holds_objects(arguments) or not all(map(is_ordinary, tensors_in(arguments))):
        return "an argument is an object, such as a cache, that the call may change"
    return None if len(gpus(inputs)) == 1 else "the inputs are not on one GPU"
