"""The stock modes: what PyTorch can do for the workload by itself. They compile beside the search."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import get_args

from kernelgrove.core.types import Measurement, Run, StockMode, Trace
from kernelgrove.profiling.model.check import ModelCheck
from kernelgrove.profiling.model.field import Entrant, Field
from kernelgrove.profiling.workers import WorkerFailed, Workers
from kernelgrove.storage.store import Store

_FIRST_SECONDS, _FINAL_SECONDS = 0.3, 2
_CLOSE = 1.3
_POLL_SECONDS = 0.2
_COMPILED = ("default", "reduce-overhead", "max-autotune")
_LEAST_AUTOTUNE_SECONDS = 45
_SAME_ON_A_CPU = "On a CPU it runs the default mode's code, since all that it adds is CUDA graphs."
_NO_GRAPH = "The workload as written cannot be captured as one graph. "
_NEEDS_DEFAULT = "It compiles all that the default mode does, which is missing."


class Baselines:
    def __init__(self, store: Store, run: Run, trace: Trace, workers: Workers) -> None:
        self.field = Field(workers, trace, run.settings.sandbox)
        self.check = ModelCheck(self.field, store.run_folder(run.id) / "model")
        self.entrants: dict[str, Entrant] = {mode: Entrant(mode, mode) for mode in get_args(StockMode)}
        self._store, self._run = store, run.id
        self._measured = {one.name: one for one in store.measurements(run.id) if one.name in self.entrants}
        self._asked = asked = run.settings.stock or _COMPILED
        self.compiles = any(mode in asked for mode in _COMPILED)
        for mode in (mode for mode in _COMPILED if mode not in asked):
            self._miss(mode, "It was not asked for.")
        self._thread = ThreadPoolExecutor(1, "baselines")
        self._work: Future[None] | None = None
        self._is_settled = False

    def start(self) -> Future[None]:
        """Measures, in the background, each mode that the store lacks."""
        self._work = self._work or self._thread.submit(self._measure_all)
        return self._work

    def wait_for_most(self) -> None:
        """Where the card has room for both, plans need not wait for max-autotune, which takes minutes longer."""
        field, quicker = self.field, self.entrants.keys() - {"max-autotune"}
        while wait([self.start()], _POLL_SECONDS).not_done:
            if field.device.is_gpu and field.is_roomy and all(mode in self._measured for mode in quicker):
                return
        self.wait()

    def wait(self) -> tuple[Measurement, ...]:
        """Every mode's measurement. Those near the best are timed again, in turn, to settle which that is."""
        self.start().result()
        if not self._is_settled:
            self._settle()
            self._is_settled = True
        return tuple(self._measured[mode] for mode in self.entrants)

    @property
    def ranking(self) -> list[Entrant]:
        """The modes that have a time, fastest first."""
        times = self._times()
        return [self.entrants[mode] for mode in sorted(times, key=times.__getitem__)]

    @property
    def best(self) -> Entrant:
        return self.ranking[0]

    def measurement(self, mode: StockMode) -> Measurement:
        return self._measured[mode]

    def close(self) -> None:
        self.field.close()
        self._thread.shutdown(wait=False)  # It may be waiting for another run to free the device.

    def _measure_all(self) -> None:
        (self._measure_side_by_side if self.field.device.is_gpu else self._measure_in_order)()

    def _measure_side_by_side(self) -> None:
        eager, graph, *compiled = self.entrants.values()
        if len(self._measured) < len(self.entrants):
            self.field.start(eager)  # It shows how many copies fit.
        list(self.field.each(lambda queue: [*map(self._measure, queue)], [[eager, graph], *([e] for e in compiled)]))

    def _measure_in_order(self) -> None:
        eager, graph, default, overhead, autotune = self.entrants.values()
        self._measure(eager)
        self._miss(graph.name, "CUDA graphs need a GPU.")
        self._measure(default)
        self._miss(overhead.name, _SAME_ON_A_CPU)
        if {default.name, autotune.name} <= {*self._asked} and (compiled := self._measured.get(default.name)):
            # It starts from the default mode's cached kernels, and on a CPU it tunes only matrix products.
            autotune.limit = min(autotune.limit, max(_LEAST_AUTOTUNE_SECONDS, compiled.setup_seconds))
            if not compiled.timing:
                self._miss(autotune.name, _NEEDS_DEFAULT)
        self._measure(autotune)

    def _measure(self, entrant: Entrant) -> None:
        if entrant.name in self._measured or self.field.closed:
            return
        try:
            rounds = self.field.race([entrant], _FIRST_SECONDS)
            self._keep(entrant.measured(rounds, self._error(entrant)))
        except WorkerFailed as failure:
            if entrant.mode == "eager":
                raise
            missing = entrant.missing(failure)
            self._keep(replace(missing, missing=_NO_GRAPH * (entrant.mode == "graph") + missing.missing))
        if not self.field.is_roomy:
            entrant.close()

    def _error(self, entrant: Entrant) -> float | None:
        if entrant.mode == "graph":  # It replays eager's own kernels.
            return self._measured["eager"].error
        try:
            return self.check.calibrate(entrant).error
        except WorkerFailed as failure:
            if not self.field.closed:
                self._store.log(self._run, f"The error of the {entrant.name} mode is unknown: {failure.reason}")
            return None

    def _settle(self) -> None:
        times = self._times()
        near = [self.entrants[mode] for mode, ms in times.items() if ms < _CLOSE * min(times.values())]
        if len(near) > 1 and all(entrant.is_alive for entrant in near):
            try:
                rounds = self.field.race(near, _FINAL_SECONDS)
            except WorkerFailed as failure:
                self._store.log(self._run, f"The stock modes could not be timed again: {failure.reason}")
            else:
                for entrant in near:
                    self._keep(replace(self._measured[entrant.name], timing=rounds.timing(entrant.name)))
        for entrant in self.entrants.values():
            if entrant is not self.best and entrant.mode != "eager":
                entrant.close()

    def _times(self) -> dict[str, float]:
        return {mode: one.timing.wall_ms.value for mode, one in self._measured.copy().items() if one.timing}

    def _miss(self, mode: str, why: str) -> None:
        if mode not in self._measured:
            self._keep(Measurement(mode, missing=why))

    def _keep(self, measurement: Measurement) -> None:
        if not self.field.closed and self._measured.get(measurement.name) != measurement:  # Closing is no failure.
            self._measured[measurement.name] = measurement
            self._store.set_measurement(self._run, measurement)
            self._store.log(self._run, f"Stock, {in_words(measurement)}")


def in_words(measurement: Measurement) -> str:
    if measurement.timing is None:
        return f"{measurement.name}: no time. {measurement.missing}"
    return f"{measurement.name}: {measurement.timing.wall_ms.value:.4g} ms."
