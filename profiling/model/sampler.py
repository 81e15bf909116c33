"""Takes the timer's samples from a worker. Untrusted code reads its own clock, so this reads one too."""

import statistics
import time

from kernelgrove.profiling.timer import Sample
from kernelgrove.profiling.workers import Worker, WorkerFailed

_SLACK, _SLACK_MS = 1.25, 10


class Sampler:
    """A sample is the median of its calls, or their mean if `audited`: a clock outside sees only their sum."""

    def __init__(self, worker: Worker, limit: float, span_ms: float, audited: bool) -> None:
        self._worker, self._limit, self._span_ms, self._audited = worker, limit, span_ms, audited
        self._spans: list[tuple[float, float]] = []

    def __call__(self) -> Sample:
        calls = self._worker.call("ready", int, self._span_ms, timeout=self._limit)
        began = time.perf_counter()
        sample = self._worker.call("sample", Sample, self._audited, timeout=self._limit)
        self._spans.append((calls * sample.wall_ms, 1e3 * (time.perf_counter() - began)))
        if not sample.wall_ms > 0:
            raise WorkerFailed("error", "It reported a time that is not positive.")
        return sample

    def doubt(self) -> str:
        """Empty unless every sample took clearly longer than the worker said."""
        if any(outside <= _SLACK * own + _SLACK_MS for own, outside in self._spans):
            return ""
        claimed, seen = (statistics.median(column) for column in zip(*self._spans, strict=True))
        return f"It reported {claimed:.3g} ms for calls that took {seen:.3g} ms."
