"""Blocks of timed calls. Each call has its own buffers, refilled with new values before every block, so no call finds
its answer, or on a GPU its data, left over from an earlier one."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelgrove.core.recording import Call
from kernelgrove.core.runtime._capture import capturing
from kernelgrove.core.verify.observe import Observation, Watch
from kernelgrove.core.verify.stage import Inputs
from kernelgrove.core.verify.trials import Trial
from kernelgrove.profiling.clock import clock
from kernelgrove.profiling.evaluation.loading import Loaded
from kernelgrove.profiling.evaluation.runner import Runner
from kernelgrove.profiling.timer import Sample


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    results: list[Any]
    calls: list[Call]
    """As the capture left them. A replay writes into the tensors that these and the results hold."""


class Blocks:
    def __init__(self, runner: Runner, call: int, count: int, rotate_weights: bool, is_stateful: bool) -> None:
        source, first = runner.source, runner.inputs(call)
        self._runner, self._call, self._is_stateful = runner, call, is_stateful
        self._inputs = [Inputs(runner.calls[call], source.device, like=first) for _ in range(count)]
        self._loaded = [runner.twin(at) if rotate_weights and at else runner.loaded for at in range(count)]
        self._calls: list[Call] = []
        self._results: list[Any] = []
        self._watch: tuple[int, Watch] | None = None
        self._graph: _Captured | None = None
        if runner.is_gpu:
            self._flush = torch.zeros(torch.cuda.get_device_properties(source.device).L2_cache_size // 2, device="cuda")
            self._graph = None if is_stateful else self._capture()

    def stage(self, trials: Sequence[Trial], watched: int | None = None, wanted: Collection[str] = ()) -> None:
        if self._is_stateful and self._watch:
            self.observe(())
        self._runner.loaded.state.fill(Trial())
        self._calls = [inputs.fill(trial) for inputs, trial in zip(self._inputs, trials, strict=True)]
        self._results, self._watch = [], None
        if watched is not None or self._is_stateful:
            at = watched or 0
            self._watch = at, self._runner.watch(lambda: self._calls[at], wanted, self._loaded[at])

    def time(self) -> Sample:
        """Launches the calls one by one, as eager code does."""
        return clock(self._launch, self._runner.source.device, len(self._calls))

    def time_on_device(self) -> Sample:
        """Replays the graph. Code that cannot be captured is launched, and pays for the gaps between its kernels."""
        first, last = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

        def queue() -> None:
            self._flush.sum()  # Refilling left the inputs in L2.
            first.record()
            (self._graph.graph.replay if self._graph else self._launch)()
            last.record()

        if self._graph:
            self._results, self._calls = self._graph.results, self._graph.calls
        wall_ms = clock(queue, self._runner.source.device, len(self._calls)).wall_ms
        return Sample(wall_ms, first.elapsed_time(last) / len(self._calls))

    def observe(self, wanted: Collection[str]) -> Observation:
        """What the watched call of the last block did."""
        assert self._watch is not None
        at, watch = self._watch
        seen = watch.observe(self._results[at] if self._results else None, wanted)
        self._runner.note_changes(watch)
        self._watch = None
        return seen

    def _launch(self, choose: Callable[[Loaded], Callable[..., Any]] = lambda loaded: loaded.module) -> None:
        self._results = [call.into(choose(each)) for call, each in zip(self._calls, self._loaded, strict=True)]

    def _capture(self) -> _Captured | None:
        trials = [Trial(call=self._call)] * len(self._inputs)
        graph = torch.cuda.CUDAGraph()
        self.stage(trials)
        self._launch()
        if any(each.declined() for each in self._loaded):
            return None
        self.stage(trials)
        with contextlib.suppress(RuntimeError):
            with capturing(graph):
                self._launch(lambda loaded: loaded.unguarded)
            return _Captured(graph, self._results, self._calls)
        return None
