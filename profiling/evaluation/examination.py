"""One candidate from loading to verdict. The search and `check` both come through here."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from kernelgrove.core.types import Device, Evaluation, Interval, Verdict
from kernelgrove.core.verify.trials import Trial, plan
from kernelgrove.profiling import sanitizer
from kernelgrove.profiling.evaluation.answers import Answers
from kernelgrove.profiling.evaluation.beside import beside
from kernelgrove.profiling.evaluation.race import BASELINE, CANDIDATE, Heat, Race
from kernelgrove.profiling.evaluation.source import RESULT, Conduct, Expected, Resources, Source
from kernelgrove.profiling.lock import untimed
from kernelgrove.profiling.workers import Worker, WorkerFailed, Workers

_SUBJECT = "kernelgrove.profiling.evaluation.subject:Subject"
_WARM = "kernelgrove.profiling.evaluation.jobs:warm"
_SECONDS_TIMED, _SECONDS_THOROUGH = 0.4, 1.5
_REPEATS_FOR_RACES = 10


class _Refused(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


@dataclass(frozen=True)
class Examination:
    workers: Workers
    device: Device
    answers: Answers
    open_baseline: Callable[[], Worker]
    timeout: float
    """For each step of the candidate's. Loading, which may build C++, gets twice that."""
    floor_ms: float = 0
    thorough: bool = False
    trusted: bool = False
    """The playbook's code counts no calls, so it is spared the long run that would show such a trick."""

    def of_candidate(self, open_candidate: Callable[[], tuple[Worker, Source]]) -> Evaluation:
        return _reported(lambda: self._examine(open_candidate))

    def of_baseline(self) -> Evaluation:
        return _reported(self._time_baseline)

    def _examine(self, open_candidate: Callable[[], tuple[Worker, Source]]) -> Evaluation:
        """Loading and each size's first call take no lock: they are the host's work, and spoil no median."""
        worker, source = open_candidate()
        with worker, self.workers.open() as judge, self.open_baseline() as baseline, contextlib.ExitStack() as others:
            beside(self.device, partial(self.answers.prepare, self.thorough))
            set_up = beside(self.device, partial(self._set_up, baseline))
            finding = self._sanitizing(open_candidate, others)
            warm = beside(self.device, partial(judge.call, _WARM, None, source.device, timeout=10 * self.timeout))
            worker.hold(_SUBJECT, source, timeout=2 * self.timeout)
            warm()
            verdict, is_interpreted = self._verify(worker, judge)
            resources = worker.call("resources", Resources, timeout=2 * self.timeout)
            _require_alone(worker)
            if is_interpreted:
                reason = f"{verdict.reason} It ran in Triton's interpreter and compiles for GPUs, so it has no time."
                return Evaluation("untimed", reason, verdict=verdict, compiled=resources.compiled)
            baseline_resources = set_up()
            heats = self._race({CANDIDATE: worker, BASELINE: baseline}, self.answers.outline.timed)
            _require_alone(worker)
            for trial, file in (item for heat in heats for item in heat.results.items()):
                self._rule(judge, trial, file)
            verdict = _sanitized(verdict, finding())
        speedups = [heat.rounds.speedup(CANDIDATE, BASELINE, on_device=True) for heat in heats]
        first, speedup = heats[0], speedups[0]
        reason = f"{verdict.reason} Speed-up {speedup.value:.2f} ({speedup.low:.2f} to {speedup.high:.2f})."
        return Evaluation(
            "timed",
            reason + _remarks(first),
            verdict=verdict,
            timing=first.rounds.timing(CANDIDATE),
            baseline=first.rounds.timing(BASELINE),
            speedup=speedup,
            worst_speedup=min(each.value for each in speedups),
            peak_bytes=resources.peak_bytes,
            baseline_peak_bytes=baseline_resources.peak_bytes,
            compiled=resources.compiled,
        )

    def _time_baseline(self) -> Evaluation:
        with self.open_baseline() as baseline:
            beside(self.device, partial(self.answers.prepare, thorough=False))
            resources = self._set_up(baseline)
            (heat,) = self._race({BASELINE: baseline}, calls=1)
        timing, peak = heat.rounds.timing(BASELINE), resources.peak_bytes
        return Evaluation(
            "timed",
            f"The target's own code.{_remarks(heat)}",
            timing=timing,
            baseline=timing,
            speedup=Interval(1, 1, 1),
            worst_speedup=1,
            peak_bytes=peak,
            baseline_peak_bytes=peak,
        )

    def _verify(self, worker: Worker, judge: Worker) -> tuple[Verdict, bool]:
        trials = plan(len(self.answers.outline.sizes), self.thorough)
        if self.thorough and self.device.is_gpu:
            trials += [Trial()] * _REPEATS_FOR_RACES
        verdicts, is_interpreted, begun = list[Verdict](), False, set[int]()
        for batch in (trials[:1], trials[1:]):  # Most faults show at once, before the other answers are worth making.
            expected = self.answers.expect(batch)
            for trial in (trial for trial in batch if trial in expected):
                compiles = trial.call not in begun
                begun.add(trial.call)
                with contextlib.nullcontext() if compiles else untimed(self.device):
                    conduct = self._run(worker, trial, expected[trial], compiles)
                is_interpreted |= conduct.is_interpreted
                unmatched = conduct.unmatched if trial.weights != "recorded" else ()
                note = f" ModelNew has no counterpart of the weights {list(unmatched[:5])}." if unmatched else ""
                verdicts.append(self._rule(judge, trial, worker.take(RESULT, self.answers.new_file()), note))
        return replace(
            verdicts[0], reason=f"Right in every trial ({len(verdicts)}). {verdicts[0].reason}"
        ), is_interpreted

    def _run(self, worker: Worker, trial: Trial, expected: Expected, compiles: bool) -> Conduct:
        # A whole network's first call compiles a hundred kernels, and the playbook's code does not hang.
        timeout = self.timeout * (5 if compiles and self.trusted and self.device.is_gpu else 1)
        try:
            conduct = worker.call("run", Conduct, trial, expected, worker.folder / RESULT, timeout=timeout)
        except WorkerFailed as failure:
            raise WorkerFailed(failure.outcome, f"On {self._name(trial)}: {failure.reason}") from None
        if conduct.fault:
            raise _Refused(Verdict(False, f"On {self._name(trial)}, {conduct.fault:.1000}."))
        if conduct.declined and trial == Trial():
            raise WorkerFailed("error", f"The candidate does not serve the recorded call: {conduct.declined:.2000}")
        return conduct

    def _rule(self, judge: Worker, trial: Trial, file: Path, note: str = "") -> Verdict:
        verdict = self.answers.rule(judge, trial, file)
        file.unlink()
        verdict = replace(verdict, reason=f"On {self._name(trial)}, {verdict.reason}.{note}")
        if not verdict.accepted:
            raise _Refused(verdict)
        return verdict

    def _sanitizing(
        self, open_candidate: Callable[[], tuple[Worker, Source]], stack: contextlib.ExitStack
    ) -> Callable[[], sanitizer.Finding]:
        if not (self.thorough and self.device.is_gpu):
            return sanitizer.Finding
        worker, source = open_candidate()
        job = partial(stack.enter_context(worker).call, sanitizer.JOB, sanitizer.Finding, source, worker.folder)

        def find() -> sanitizer.Finding:
            try:
                return job(timeout=self.timeout)
            except WorkerFailed as failure:  # The tool can fail on code that has passed every trial without it.
                how = "ran out of time" if failure.outcome == "timeout" else f"failed ({failure.reason:.200})"
                return sanitizer.Finding(skipped=f"compute-sanitizer {how}, so stray reads may be missed.")

        return beside(self.device, find)

    def _race(self, lanes: Mapping[str, Worker], calls: int) -> list[Heat]:
        alone = partial(self.workers.exclusive, self.device)
        race = Race(self.device, self.answers.outline, self.timeout, self.answers.new_file, self.floor_ms, alone)
        hidden = [self.answers.timed(call) for call in range(calls)]
        soaks = self.thorough and not self.trusted
        seconds = _SECONDS_THOROUGH if soaks else _SECONDS_TIMED
        try:
            return [
                race.run(lanes, call, hidden[call], seconds / (4 if call else 1), soaks and not call)
                for call in range(calls)
            ]
        except WorkerFailed as failure:
            raise WorkerFailed(failure.outcome, f"While it was timed: {failure.reason}") from None

    def _set_up(self, baseline: Worker) -> Resources:
        baseline.hold(_SUBJECT, self.answers.source, timeout=10 * self.timeout)
        return baseline.call("resources", Resources, timeout=10 * self.timeout)

    def _name(self, trial: Trial) -> str:
        return f"{trial} (shapes {self.answers.outline.sizes[trial.call]})" if trial.call else str(trial)


def _reported(examine: Callable[[], Evaluation]) -> Evaluation:
    start = time.monotonic()
    try:
        evaluation = examine()
    except _Refused as refusal:
        evaluation = Evaluation("wrong", refusal.verdict.reason, verdict=refusal.verdict)
    except WorkerFailed as failure:
        evaluation = Evaluation(failure.outcome, failure.reason)
    return replace(evaluation, seconds=time.monotonic() - start)


def _sanitized(verdict: Verdict, found: sanitizer.Finding) -> Verdict:
    if found.fault:
        raise _Refused(Verdict(False, f"On the recorded inputs, compute-sanitizer found: {found.fault:.1000}"))
    return replace(verdict, reason=f"{verdict.reason} {found.skipped:.300}".strip())


def _require_alone(worker: Worker) -> None:
    if count := worker.children():
        raise WorkerFailed("error", f"The candidate left child processes running ({count}). They were ended.")


def _remarks(heat: Heat) -> str:
    doubt = f" Both times are by an outside clock, because {heat.doubt}." if heat.doubt else ""
    return doubt + (f" The times are unsure: {heat.rounds.spoiled}." if heat.rounds.spoiled else "")
