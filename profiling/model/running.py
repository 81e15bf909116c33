"""Inside a worker: one copy of the model in one mode, ready to be timed or to show its outputs."""

import importlib
import resource
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
from torch.profiler import ProfilerActivity, profile

from kernelgrove.core.recording import clone
from kernelgrove.core.types import Device, StockMode
from kernelgrove.core.workload import seed_everything
from kernelgrove.profiling.clock import clock
from kernelgrove.profiling.lock import untimed
from kernelgrove.profiling.model.calls import record_calls
from kernelgrove.profiling.model.field import PACKAGE, Memory, Served
from kernelgrove.profiling.model.outputs import cases, held, observe, save, watch_changes
from kernelgrove.profiling.model.stock import Replay, compile_stock, locked_unless_compiling, open_workload
from kernelgrove.profiling.observe import module_times
from kernelgrove.profiling.timer import Sample

_WARM_UPS = 3
_WARM_UPS_OF_GRAPHS = 7
"""A capture is tried in the second call. If it fails, the parts take two more, and so do theirs."""
_SLOW_MS = 2000
_MOST_CALLS, _MOST_COPIES = 5000, 8
_UNCOMPILED = ("eager", "graph")


class Running:
    def __init__(self, snapshot: str, device: Device, folder: Path, mode: StockMode) -> None:
        self._device, self._folder = device, folder
        self._workload = workload = open_workload(snapshot, device)
        self._package: Any = None
        self._steps: list[Callable[[], Any]] = []
        self._step: Callable[[], Any] | None = None
        compiles = device.is_gpu and (mode not in _UNCOMPILED or (folder / PACKAGE / "_compiled.py").exists())
        # Otherwise each call takes the lock anew, so that no timing waits for more than one.
        turn: Callable[[], Any] = nullcontext if compiles else partial(untimed, device)
        with locked_unless_compiling(device) if compiles else nullcontext():
            if (folder / PACKAGE).exists():
                sys.path.insert(0, str(folder))
                self._package = importlib.import_module(PACKAGE)
                self._package.apply(workload.model)
            if mode not in _UNCOMPILED:
                compile_stock(workload, mode)
            call = clone(workload.calls[0])
            changes = watch_changes(lambda: held(call))
            with turn():
                workload(call)
            if not changes():
                self._step = partial(workload, call)
            if mode == "graph":
                with turn():
                    self._step = Replay(self._step or _refuse_graph)
            for _ in range(_WARM_UPS_OF_GRAPHS if (folder / PACKAGE / "_graphs.py").exists() else _WARM_UPS):
                with turn():
                    self._ms = clock(self._next_step(), device.name).wall_ms
                if self._ms > _SLOW_MS and not device.is_gpu:
                    break

    def ready(self, span_ms: float) -> int:
        """Prepares as many calls as fill this time, and says how many."""
        if self._ms < 4 * span_ms:  # Another process has just had the caches and the clocks.
            self._ms = clock(self._next_step(), self._device.name).wall_ms
        most = _MOST_CALLS if self._step else _MOST_COPIES
        self._steps = [self._next_step() for _ in range(min(max(round(span_ms / self._ms), 1), most))]
        seed_everything(0)  # So that a workload that samples does the same work in every mode.
        return len(self._steps)

    def sample(self, as_mean: bool) -> Sample:
        samples = [clock(step, self._device.name) for step in self._steps]
        on_device = [sample.device_ms for sample in samples if sample.device_ms is not None]
        typical = statistics.fmean if as_mean else statistics.median
        return Sample(typical([sample.wall_ms for sample in samples]), typical(on_device) if on_device else None)

    def served(self) -> Served:
        """In one call like the timed ones."""
        before = self._package.stats(self._workload.model)
        self._next_step()()
        after = self._package.stats(self._workload.model)
        return Served(
            *(dict(Counter(after[key]) - Counter(before[key])) for key in ("targets", "reasons", "whole_calls"))
        )

    def memory(self) -> Memory:
        if not self._device.is_gpu:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
            return Memory(peak, psutil.virtual_memory().available)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        clock(self._next_step(), self._device.name)
        return Memory(torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[0])

    def outputs(self, file: str, names: Sequence[str], own_loop: bool, repeats: int) -> None:
        """Each case runs `repeats` times, so that the last goes the way that later calls will."""
        found = {}
        for case in cases(self._workload):
            for _ in range(repeats if case.name in names else 0):
                found[case.name] = observe(self._workload, case.call, own_loop)
        save(found, str(self._folder / file))

    def calls(self, file: str, case: str, paths: Sequence[str], own_loop: bool) -> None:
        save(record_calls(self._workload, case, paths, own_loop), str(self._folder / file))

    def module_times(self, replaced: Sequence[str]) -> dict[str, float]:
        """A hook inside a replaced module would send its calls back to the original code."""
        model = self._workload.model
        inside = {part for path in replaced for part in list(model.get_submodule(path).modules())[1:]}
        return module_times(self._workload, [path for path, module in model.named_modules() if module not in inside])

    def loose_share(self) -> float:
        """Of the GPU's time in one call, the share in torch's own small kernels, which a compiler could fuse."""
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            clock(self._next_step(), self._device.name)
        times = {event.key: event.self_device_time_total for event in profiler.key_averages()}
        loose = sum(time for name, time in times.items() if "at::native" in name or "Memcpy" in name)
        return loose / sum(times.values()) if any(times.values()) else 1

    def _next_step(self) -> Callable[[], Any]:
        """A call that changes its arguments, such as a cache, gets fresh ones, made before the clock starts."""
        return self._step or partial(self._workload, clone(self._workload.calls[0]))


def _refuse_graph() -> NoReturn:
    raise RuntimeError("the call changes its arguments, so a replay would not repeat it")
