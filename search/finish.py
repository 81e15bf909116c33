"""The last step of a run: from the search's winners to the fastest plan that is right, and its headline figure."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kernelgrove.core.errors import KernelgroveError
from kernelgrove.core.types import Finish, Node, Result, Run, StockMode, Trace, Verdict
from kernelgrove.profiling.model.field import SETUP_SECONDS
from kernelgrove.profiling.workers import WorkerFailed, Workers
from kernelgrove.search.baselines import Baselines
from kernelgrove.search.finalists import Examines, Finalists
from kernelgrove.search.review import Review
from kernelgrove.search.trials import PLAIN, Trial, Trials
from kernelgrove.storage.store import Store

_HEADLINE_SECONDS = 4
_CLEAR_WIN = 1.2
_MUCH_OUTSIDE = 0.3
_LEAST_SECONDS = 60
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
    baselines.wait()
    try:
        baselines.check.character()
    except WorkerFailed as failure:
        raise KernelgroveError(f"No plan can be checked, because the reference failed: {failure.reason}") from failure
    why = "No candidate was both right and faster than the code it replaces."
    if found := finalists.sound():
        plain, calls = found
        module_ms = _module_ms(trials, plain)
        why = "No plan with kernels passed its checks."
        for trial in _fastest_first(trials, plain, module_ms):
            if result := _headline(trials, trial.nodes, trial.finish):
                speedup = result.speedup
                if speedup.low > 1:
                    is_same = trial.nodes == plain.nodes
                    after = module_ms if is_same else _module_ms(trials, trials.trial(trial.nodes))
                    _after_file(store, run.id).write_text(json.dumps(after))
                    return _with_reason(result, f"{result.verdict.reason} {calls.reason}")
                why = f"The best plan ran at {speedup.value:.2f}x its speed ({speedup.low:.2f} to {speedup.high:.2f})."
                break
    return _stock(trials, why)


def patched_module_ms(store: Store, run: str) -> dict[str, float] | None:
    """As `Trace.module_ms`, with the winners in place and no compilation or graph. Replaced modules have no parts."""
    file = _after_file(store, run)
    return (json.loads(file.read_text()) or None) if file.exists() else None


def _fastest_first(trials: Trials, plain: Trial, module_ms: Mapping[str, float]) -> Iterator[Trial]:
    """The plans to offer. A dearer finish must clearly beat the one before it, which stays as the fallback."""
    leaders = [plain]
    over_stock = trials.duel(plain, trials.baselines.best)
    if over_stock is None:
        return
    compiled = trials.baselines.measurement("default")
    limit = min(max(_LEAST_SECONDS, 3 * compiled.setup_seconds), SETUP_SECONDS)

    def challenge(*finishes: Finish) -> None:
        if trials.store.requested(trials.run.id) == "stop":
            return
        for trial in trials.ready([trials.trial(plain.nodes, finish, limit=limit) for finish in finishes]):
            speedup = trials.duel(trial, leaders[-1].entrant)
            wins = speedup is not None and speedup.low > 1
            (leaders[-1] if wins else trial).entrant.close()
            leaders.extend([trial] if wins else [])

    if trials.field.device.is_gpu:
        challenge(Finish(graph=True))
        challenge(Finish("model", graph=True), Finish("model", "reduce-overhead"))
        if leaders[-1].finish.compile == "nothing":  # The model as a whole may be more than the compiler can take.
            challenge(Finish("targets", graph=leaders[-1].finish.graph))
        elif trials.baselines.best.mode == "max-autotune":
            limit = SETUP_SECONDS
            challenge(replace(leaders[-1].finish, mode="max-autotune"))
    else:
        inside = sum(module_ms.get(path, 0) for path in trials.paths(plain))
        if compiled.timing and (over_stock.low < _CLEAR_WIN or inside < (1 - _MUCH_OUTSIDE) * module_ms.get("", 0)):
            challenge(Finish("model"))
        if len(leaders) == 1 and over_stock.low < 1:
            challenge(Finish("targets"))
    yield _without_dead_weight(trials, leaders.pop())
    yield from reversed(leaders)


def _without_dead_weight(trials: Trials, best: Trial) -> Trial:
    """Times the plan without each winner, least worthy first. A compiled plan gets only so long for this."""
    pins = {node.id for node in Review(trials.store, trials.run.id).pins.values()}
    end = time.monotonic() + best.entrant.limit
    for node in reversed(best.nodes):
        if len(best.nodes) == 1 or (best.finish.compile != "nothing" and time.monotonic() > end):
            break
        if node.id in pins:
            continue
        rest = [other for other in best.nodes if other is not node]
        without = trials.trial(rest, best.finish, f"kernels but those for {node.target}", best.entrant.limit)
        speedup = trials.duel(without, best.entrant, record=False)
        if speedup and speedup.value >= 1:
            trials.log(f"Left out node {node.id}, the winner for {node.target}: the whole model is no faster with it.")
            best, without = without, best
        without.entrant.close()
    best.entrant.close()
    return best


def _headline(trials: Trials, nodes: Sequence[Node], finish: Finish, name: str = "") -> Result | None:
    """Times the package in a fresh process, since the one that won was chosen partly by luck. Then checks it."""
    baselines, ours = trials.baselines, trials.trial(nodes, finish, name)
    eager, stock, entrant = baselines.entrants["eager"], baselines.best, ours.entrant
    trials.say("Timing and checking the package beside the best stock mode")
    try:
        rounds = trials.race(list(dict.fromkeys([entrant, stock, eager])), _HEADLINE_SECONDS)
        served = trials.served(ours)
        # Last, because other sizes make a compiled model compile again, into slower code.
        verdict: Verdict = trials.check.outputs(entrant, repeats=1 if finish == PLAIN else 3)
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


def _stock(trials: Trials, why: str) -> Result:
    """The best stock mode as a package, or the model as it is if that package fails."""
    best = trials.baselines.best.mode
    for mode in dict.fromkeys([best, "eager"]):
        if result := _headline(trials, (), _AS_A_FINISH[mode], f"{mode}, exported"):
            said = f"Stock PyTorch is fastest, in its {best} mode. {why}"
            said += "" if mode == best else " That mode failed as a package, so the plan changes nothing."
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
