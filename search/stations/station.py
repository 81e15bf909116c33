"""All that a run does on one device. A candidate and its baseline meet inside one call, so always on one card."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.errors import KernelgroveError
from kernelgrove.core.types import Device, Evaluation, Result, Run, Target, Trace
from kernelgrove.profiling.evaluate import Evaluator
from kernelgrove.profiling.nsight import ncu
from kernelgrove.profiling.nsight.profile import Profile
from kernelgrove.profiling.workers import Workers
from kernelgrove.search.baselines import Baselines
from kernelgrove.search.finish import finish
from kernelgrove.search.stations.link import Unfit
from kernelgrove.search.stations.turns import Turns
from kernelgrove.storage.store import Store

_TRACE_SECONDS, _PROBE_SECONDS = 3600, 300
_NO_MEMORY = re.compile("out of memory|_ALLOC_FAILED")


class _Patient:
    """An evaluation that runs out of the device's memory may have been crowded out, so it gets a second try alone."""

    def __init__(self, evaluator: Evaluator, turns: Turns) -> None:
        self._evaluator, self._turns = evaluator, turns

    def evaluate(self, target: Target, candidate: Candidate, **how: bool) -> Evaluation:
        return self._with_room(partial(self._evaluator.evaluate, target, candidate, **how))

    def baseline(self, target: Target) -> Evaluation:
        return self._with_room(partial(self._evaluator.baseline, target))

    def _with_room(self, evaluate: Callable[[], Evaluation]) -> Evaluation:
        for turn in (self._turns.shared, self._turns.alone):
            with turn():
                evaluation = evaluate()
            if evaluation.right or not _NO_MEMORY.search(evaluation.reason):
                break
        return evaluation


class Station:
    """Any thread may use it. Targets go by name, since each machine keeps their recordings in a place of its own."""

    def __init__(self, store: Store, run: Run, variables: Mapping[str, str] | None = None) -> None:
        """`variables` go into its workers' environment."""
        self._store, self._run = store, run
        self._workers = Workers(store.run_folder(run.id) / "scratch", variables=variables)
        self._workers.warm(confined=False)
        self._device: Device | None = None
        self._turns = Turns()

    def trace(self) -> Trace:
        job, folder = "kernelgrove.profiling.trace:trace", self._store.run_folder(self._run.id)
        trace = self._workers.run(job, Trace, self._run.settings, folder, timeout=_TRACE_SECONDS)
        self._device = trace.device
        return trace

    def use(self, trace: Trace) -> None:
        """Comes before all that follows. Raises `Unfit` unless this device is like the one that made the trace."""
        job = "kernelgrove.profiling.evaluation.jobs:probe"
        try:
            own = self._device or self._workers.run(job, Device, trace.device.name, timeout=_PROBE_SECONDS)
        except KernelgroveError as error:
            raise Unfit(str(error)) from error
        if own.label != trace.device.label and own.is_gpu:
            raise Unfit(f"It is a {own.label}, and this run's times are those of a {trace.device.label}.")
        self._trace = replace(trace, device=replace(trace.device, uuid=own.uuid))
        self._targets = {target.name: target for target in trace.targets}
        self._workers.use(trace.snapshot)
        self._evaluator = _Patient(
            Evaluator(self._workers, self._trace.device, self._run.settings.sandbox), self._turns
        )

    def evaluate(self, target: str, candidate: Candidate | None, trusted: bool) -> Evaluation:
        if candidate is None:
            return self._evaluator.baseline(self._targets[target])
        return self._evaluator.evaluate(self._targets[target], candidate, trusted=trusted)

    def run(self, job: str, result: Any, timeout: float, *args: Any) -> Any:
        own = [self._trace.device if isinstance(arg, Device) else arg for arg in args]
        with self._turns.shared():
            return self._workers.run(job, result, *own, timeout=timeout)

    def profile(
        self, target: str, candidate: Candidate | None, timed: Evaluation | None, confined: bool, full: bool
    ) -> Profile:
        place = self._workers, self._trace, self._targets[target]
        return ncu.profile(*place, candidate, timed, confined=confined, full=full)

    def start_baselines(self) -> None:
        self._baselines.start()

    def finish(self) -> Result:
        self.start_baselines()
        return finish(self._store, self._run, self._trace, self._workers, self._evaluator, self._baselines)

    def close(self) -> None:
        try:
            if "_baselines" in vars(self):
                self._baselines.close()
        finally:
            self._workers.close()

    @cached_property
    def _baselines(self) -> Baselines:
        return Baselines(self._store, self._run, self._trace, self._workers)
