"""Times each kernel call of a recipe alone, on its real arguments, at each setting of its knobs. It runs in a worker.

A variant costs one compilation here, where an evaluation costs seconds and blurs it with all the other calls.
"""

import importlib
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from kernelgrove.core import recording
from kernelgrove.core.candidate import Setting
from kernelgrove.core.tape.graph import Kernel, Tape, ancestors, call, is_tensor, is_weight, notes, run, value
from kernelgrove.core.types import Device
from kernelgrove.profiling.clock import clock
from kernelgrove.profiling.lock import device_lock
from kernelgrove.profiling.model.stock import Replay
from kernelgrove.search.playbook.rewrite import rewritten
from kernelgrove.search.playbook.sites import knobs_of, sites

Settings = dict[str, Setting]
_CALLS, _SAMPLES = 8, 7
_ROTATED_BYTES = 128 << 20
_REAL_GAIN = 1.03
_SMALLEST_SHARE = 0.01
_MOST_ERROR = 0.03


@torch.no_grad()
def fit(
    file: str, device: Device, recipe: Collection[str], known: Collection[str], shard: int, shards: int, seconds: float
) -> dict[str, Settings]:
    """The knobs to change at every `shards`th site that is not `known`. The dearest sites come first."""
    budget = _Budget(device, seconds)
    if device.is_gpu:
        torch.cuda.set_device(device.name)
    if (recorded := recording.load(file)).calls[0].conditions:  # In training, the knobs are those of the backward.
        return {}
    if device.is_gpu and shard >= (shards := min(shards, _tapes_that_fit(recorded, device))):
        return {}
    tape, _ = rewritten(recorded, "triton" if device.is_gpu else "cpp", recipe)
    found = sites(tape)
    firsts = {nodes[0]: name for name, nodes in found.items() if name not in known}
    own = dict(list(firsts.items())[shard::shards])
    trials = {own[node]: _Trial(node, read, budget) for node, read in _walk(tape) if node in own}
    costs = {name: trial.best_ms * len(found[name]) for name, trial in trials.items()}
    fitted = {}
    for name in sorted(costs, key=costs.__getitem__, reverse=True):
        if budget.lasts:
            is_large = costs[name] >= _SMALLEST_SHARE * sum(costs.values())
            fitted[name] = trials[name].descend() if is_large else {}
    return fitted


class _Budget:
    """A wait for the device is free of charge: one profile can hold that for as long as all fitting may take."""

    def __init__(self, device: Device, seconds: float) -> None:
        self.device, self._end = device, time.monotonic() + seconds

    @property
    def lasts(self) -> bool:
        return time.monotonic() < self._end

    @contextmanager
    def alone(self) -> Iterator[None]:
        asked = time.monotonic()
        with device_lock(self.device):
            self._end += time.monotonic() - asked
            yield


class _Trial:
    """One call, repeated. In a model each layer's weights come from memory, so each repeat has its own."""

    def __init__(self, node: Node, read: Callable[[Node], Any], budget: _Budget) -> None:
        assert isinstance(node.target, Kernel)
        self._launcher, self._knobs, self._budget = _launcher(node.target), knobs_of(node.target), budget
        weights = {step: read(step) for step in node.all_input_nodes if _is_made_of_weights(step)}
        copies = min(_CALLS, 1 + _ROTATED_BYTES // max(1, sum(weight.nbytes for weight in weights.values())))
        given = {step: read(step) for step in node.all_input_nodes}
        rotated = [given | dict(zip(weights, recording.clone([*weights.values()]), strict=True)) for _ in range(copies)]
        self._calls = [map_arg((node.args, node.kwargs), rotated[at % copies].__getitem__) for at in range(_CALLS)]
        self._expected: Tensor | None = None
        self.best_ms = self._ms({})

    def descend(self) -> Settings:
        """One knob after another, each keeping its best value."""
        best: Settings = {}
        for knob in self._knobs:
            for choice in knob.choices:
                if choice != knob.value and self._budget.lasts:
                    ms = self._ms(settings := best | {knob.name: choice})
                    if ms * _REAL_GAIN < self.best_ms:
                        best, self.best_ms = settings, ms
        return best

    def _ms(self, settings: Settings) -> float:
        def launch() -> Any:
            for args, kwargs in self._calls:
                result = self._launcher(*args, **{**kwargs, **settings})
            return result

        with suppress(Exception):  # Mostly a tile that does not fit the card.
            step = Replay(launch) if self._budget.device.is_gpu else launch
            if not self._agrees(step()):
                return math.inf
            with self._budget.alone():
                samples = [clock(step, self._budget.device.name) for _ in range(_SAMPLES)]
            return min(sample.device_ms or sample.wall_ms for sample in samples)
        return math.inf

    def _agrees(self, result: Any) -> bool:
        """Loosely, with the first setting that ran. Else one wrong setting would cost the edit every site's gain."""
        found = (result[0] if isinstance(result, tuple) else result).float().nan_to_num(0, 0, 0)
        self._expected = found if self._expected is None else self._expected
        return bool((found - self._expected).norm() <= _MOST_ERROR * self._expected.norm())


class _Results(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.nbytes += 0 if func.is_view else sum(tensor.nbytes for _, tensor in recording.tensors(result))
        return result


def _tapes_that_fit(recorded: recording.Recording, device: Device) -> int:
    """In half of the card. A tape keeps every step's result, which is gigabytes for a network, and `_walk` does too."""
    first = recording.clone(recorded.calls[0])
    with first.context(recorded.module), _Results() as results:
        first.into(recorded.module)
    each = 2 * (results.nbytes + sum(weight.nbytes for weight in recorded.module.parameters()))
    return max(torch.cuda.mem_get_info(device.name)[1] // 2 // max(each, 1), 1)


def _walk(tape: Tape) -> Iterator[tuple[Node, Callable[[Node], Any]]]:
    """Runs what the kernels feed, so that arguments have their real strides. Caches keep their recorded replies."""
    made: dict[Node, Any] = {}

    def read(node: Node) -> Any:
        return made[node] if node in made else value(node)

    for node in tape.preparations:  # Or each timed call would first copy its weights into place.
        call(_launcher(node.target), *map_arg((node.args, node.kwargs), value))
    for node in tape.graph.nodes:
        yield node, read
        if node.op == "output" or notes(node).effect or notes(node).opaque or node in tape.preparations:
            continue
        if isinstance(node.target, Kernel):
            args, kwargs = map_arg((node.args, node.kwargs), read)
            made[node] = _launcher(node.target)(*args, **kwargs)
        elif made.keys() & node.all_input_nodes:
            made[node] = run(node, read)


def _launcher(kernel: Any) -> Any:
    return getattr(importlib.import_module(f"{__package__}.kernels.{kernel.module}"), kernel.name)


def _is_made_of_weights(node: Node) -> bool:
    return is_tensor(node) and all(is_weight(step) for step in ancestors(node) if not step.all_input_nodes)
