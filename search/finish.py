"""The last step of a run: from the search's winners to the fastest plan that is right, and its headline figure."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kernelgrove.core.errors import KernelgroveError
from kernelgrove.core.types import Finish, Node, Result, Run, StockMode, Trace
from kernelgrove.profiling.workers import WorkerFailed, Workers
from kernelgrove.search.baselines import Baselines
from kernelgrove.search.finalists import Examines, Finalists
from kernelgrove.search.finishes import fastest_first
from kernelgrove.search.review import Review
from kernelgrove.search.trials import PLAIN, Trial, Trials
from kernelgrove.search.winners import contenders, saving, winners
from kernelgrove.storage.store import Store

TOO_NOISY = "The timings were too noisy to prove a gain, so try again on a quiet machine. The plan is stock PyTorch"
_NO_WINNER = "No candidate was both right and faster than the code that it replaces."
_LEFT_OUT = "The search's winners were left out of the whole model, and the log says why."
_HEADLINE_SECONDS = 4
_NOTICEABLE = 0.05
_AS_A_FINISH: Mapping[StockMode, Finish] = {
    "eager": PLAIN,
    "graph": Finish(graph=True),
    "default": Finish("model"),
    "reduce-overhead": Finish("model", "reduce-overhead"),
    "max-autotune": Finish("model", "max-autotune"),
}


def finish(store: Store, run: Run, trace: Trace, workers: Workers, evaluator: Examines, baselines: Baselines) -> Result:
    trials = Trials(store, run, trace, baselines)
    finalists = Finalists(trials, evaluator)
    _after_file(store, run.id).unlink(missing_ok=True)
    finalists.verified()  # The stock modes may still be compiling.
    trials.say("Waiting for the stock modes")
    baselines.wait_for_most()
    try:
        baselines.check.character()
    except WorkerFailed as failure:
        raise KernelgroveError(f"No plan can be checked, because the reference failed: {failure.reason}") from failure
    if (found := finalists.sound()) is None:
        why = _LEFT_OUT if winners(store, run.id) else _NO_WINNER
        return _stock(trials, why, is_sure=not _may_gain(store, run, trace))
    plain, calls = found
    module_ms = _module_ms(trials, plain)
    for trial in fastest_first(trials, plain, module_ms):
        if (result := _headline(trials, trial.nodes, trial.finish)) is None:
            continue
        if (gain := result.speedup).low <= 1:
            why = f"The best plan ran at {gain.value:.2f}x that ({gain.low:.2f} to {gain.high:.2f})."
            return _stock(trials, why, is_sure=not (gain.hides_a_gain or _may_gain(store, run, trace)))
        if trial.nodes != plain.nodes:
            module_ms = _module_ms(trials, trials.trial(trial.nodes))
        _after_file(store, run.id).write_text(json.dumps(module_ms))
        return _with_reason(result, f"{result.verdict.reason} {calls.reason}")
    return _stock(trials, "No plan with kernels passed its checks.")


def patched_module_ms(store: Store, run: str) -> dict[str, float] | None:
    """As `Trace.module_ms`, with the winners in place and no compilation or graph. Replaced modules have no parts."""
    file = _after_file(store, run)
    return (json.loads(file.read_text()) or None) if file.exists() else None


def _headline(trials: Trials, nodes: Sequence[Node], finish: Finish, name: str = "") -> Result | None:
    """Times the package in a fresh process, since the one that won was chosen partly by luck. Then checks it."""
    baselines, ours = trials.baselines, trials.trial(nodes, finish, name)
    eager, stock, entrant = baselines.entrants["eager"], trials.ranking()[0], ours.entrant
    trials.say("Timing and checking the package beside the best stock mode")
    try:
        rounds = trials.race(list(dict.fromkeys([entrant, stock, eager])), _HEADLINE_SECONDS)
        served = trials.served(ours)
        # Last, because other sizes make a compiled model compile again, into slower code.
        verdict = trials.check.outputs(entrant, repeats=1 if finish == PLAIN else 3)
        if not verdict.accepted:
            raise WorkerFailed("wrong", f"It fails the whole-model check. {verdict.reason}")
    except WorkerFailed as failure:
        trials.fail(entrant, failure)
        return None
    entrant.close()
    trials.record(entrant.measured(rounds, verdict.error))
    stock = eager if rounds.speedup(eager.name, stock.name).value > 1 else stock
    return Result(
        plan=ours.plan,
        best_stock=stock.mode,
        eager=rounds.timing(eager.name),
        stock=rounds.timing(stock.name),
        optimized=rounds.timing(entrant.name),
        speedup=rounds.speedup(entrant.name, stock.name),
        verdict=verdict,
        served=sum(served.targets.values()),
        fallen_back=sum(served.reasons.values()),
        extra_bytes=max((entrant.peak_bytes or 0) - (eager.peak_bytes or 0), 0) if trials.field.device.is_gpu else 0,
        measurements=(*baselines.wait(), *trials.measurements.values()),
    )


def _may_gain(store: Store, run: Run, trace: Trace) -> bool:
    """Whether noise hid the gain of a target that matters to the whole model."""
    review = Review(store, run.id)
    unproved = {target.name: target for target in trace.targets if not contenders(review, target.name)}
    return any(
        node.speedup.hides_a_gain and saving(unproved[node.target], node.speedup.value) > _NOTICEABLE
        for node in review.nodes.values()
        if node.target in unproved and node.speedup and not review.is_excluded(node.id)
    )


def _stock(trials: Trials, why: str, is_sure: bool = True) -> Result:
    """The fastest stock mode that works as a package, which for eager is one that changes nothing."""
    replaying = ("graph", "reduce-overhead") if trials.trains else ()  # A package's graphs hold no backward pass.
    for mode in (entrant.mode for entrant in trials.ranking() if entrant.mode not in replaying):
        result = _headline(trials, (), _AS_A_FINISH[mode], f"{mode}, exported")
        if result and (mode == "eager" or result.best_stock != "eager"):
            said = f"{'Stock PyTorch is fastest' if is_sure else TOO_NOISY}, in its {result.best_stock} mode. {why}"
            said += "" if mode == result.best_stock else f" The plan is the {mode} mode, the best as a package."
            trials.log(said)
            return _with_reason(result, f"{said} {result.verdict.reason}")
    raise KernelgroveError(f"The unmodified model failed: {trials.measurements['eager, exported'].missing}")


def _module_ms(trials: Trials, plain: Trial) -> dict[str, float]:
    try:
        return trials.field.ask(plain.entrant, "module_times", dict[str, float], trials.paths(plain))
    except WorkerFailed as failure:
        trials.log(f"The patched model's modules could not be timed: {failure.reason}")
        return {}


def _with_reason(result: Result, reason: str) -> Result:
    return replace(result, verdict=replace(result.verdict, reason=reason))


def _after_file(store: Store, run: str) -> Path:
    return store.run_folder(run) / "patched-module-ms.json"
