"""Chooses how the model runs around its kernels, and which winners stay, by timing the whole model."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from kernelgrove.core.types import Finish, Interval, Node
from kernelgrove.profiling.model.field import SETUP_SECONDS
from kernelgrove.search.review import Review
from kernelgrove.search.trials import Trial, Trials

_CLEAR_WIN = 1.3
_MUCH_OUTSIDE = 0.3
_MUCH_LOOSE = 0.12
_SMALL_SHARE = 0.05
_LEAST_SECONDS = 60
_GRAPH = Finish(graph=True)


class Ladder:
    """A dearer finish must clearly beat the leader, which then stays as its fallback."""

    def __init__(self, trials: Trials, plain: Trial) -> None:
        self.trials, self.leaders = trials, [plain]
        stock = trials.baselines.measurement("default")
        compiling = stock.setup_seconds or trials.baselines.measurement("reduce-overhead").setup_seconds
        # A graph compiles nothing, but it loads the model and calls it several times, which may be slow in itself.
        needs = 2 * compiling, 4 * plain.entrant.setup_seconds
        self.limit = min(max(_LEAST_SECONDS, *needs), SETUP_SECONDS)
        self.stock_compiles = stock.timing is not None

    @property
    def leader(self) -> Trial:
        return self.leaders[-1]

    def challenge(self, *finishes: Finish) -> None:
        trials = self.trials
        if trials.store.requested(trials.run.id) == "stop":
            return
        for trial in trials.ready([trials.trial(self.leader.nodes, finish, limit=self.limit) for finish in finishes]):
            speedup = trials.duel(trial, self.leader.entrant)
            if speedup and speedup.low > 1:
                self.leader.entrant.close()
                self.leaders.append(trial)
            else:
                trial.entrant.close()


def fastest_first(trials: Trials, plain: Trial, module_ms: Mapping[str, float]) -> Iterator[Trial]:
    """The plans to offer. `module_ms` holds the plain trial's times."""
    if (over_stock := trials.duel(plain, trials.baselines.best)) is None:
        return
    ladder = Ladder(trials, plain)
    if trials.field.device.is_gpu:
        _on_a_gpu(ladder)
    else:
        inside = sum(module_ms.get(path, 0) for path in trials.paths(plain))
        _on_a_cpu(ladder, over_stock, 1 - inside / module_ms[""] if module_ms.get("") else 0)
    best = _without_dead_weight(trials, ladder.leader)
    yield best
    yield from (trial for trial in reversed(ladder.leaders) if trial is not best)


def _on_a_gpu(ladder: Ladder) -> None:
    """Compiling takes minutes, and under a graph it can only fuse the small kernels that are left."""
    trials = ladder.trials
    if trials.trains:  # The package's graphs hold no backward pass.
        ladder.challenge(*[Finish("model")] * trials.baselines.compiles)
        return
    ladder.challenge(_GRAPH)
    if not trials.baselines.compiles:
        return
    if ladder.leader.finish != _GRAPH:
        ladder.challenge(Finish("model", "reduce-overhead"), Finish("targets"))
    elif trials.check.character().calls_generate:  # The graphs of its steps hold no compiled code.
        return
    elif not trials.replays_whole(ladder.leader):
        ladder.challenge(Finish("model", "reduce-overhead"), Finish("targets", graph=True))
    elif trials.loose_share(ladder.leader) > _MUCH_LOOSE:
        ladder.challenge(Finish("targets", graph=True), Finish("model", graph=True))
    if ladder.leader.finish.compile == "nothing" or (stock := trials.ranking()[0]).mode != "max-autotune":
        return
    if (lead := trials.duel(ladder.leader, stock, record=False)) and lead.low <= _CLEAR_WIN:
        ladder.limit = SETUP_SECONDS
        ladder.challenge(replace(ladder.leader.finish, mode="max-autotune"))


def _on_a_cpu(ladder: Ladder, over_stock: Interval, share_outside: float) -> None:
    """Compiling takes longer than the rest of finishing, so it is tried only where it could pay."""
    is_clear = over_stock.low > 1 and over_stock.value > _CLEAR_WIN
    if ladder.stock_compiles and (not is_clear or share_outside > _MUCH_OUTSIDE):
        ladder.challenge(Finish("model"))
    if ladder.trials.baselines.compiles and ladder.leader.finish.compile == "nothing" and over_stock.low <= 1:
        ladder.challenge(Finish("targets"))


def _is_settled(trials: Trials, node: Node, plan: Trial) -> bool:
    """Under a graph alone, a call takes the time that the search measured, and a small one's gain shows only there."""
    speedup = node.evaluation.speedup if node.evaluation else None
    is_clear = speedup is not None and speedup.low > _CLEAR_WIN
    return plan.finish == _GRAPH and (is_clear or trials.target(node).share < _SMALL_SHARE)


def _without_dead_weight(trials: Trials, best: Trial) -> Trial:
    """Times the plan without each winner, least worthy first. A compiled plan gets only so long for this."""
    pins = {node.id for node in Review(trials.store, trials.run.id).pins.values()}
    end = time.monotonic() + best.entrant.limit
    for node in [node for node in reversed(best.nodes) if node.id not in pins and not _is_settled(trials, node, best)]:
        if len(best.nodes) == 1 or (best.finish.compile != "nothing" and time.monotonic() > end):
            break
        rest = [other for other in best.nodes if other is not node]
        without = trials.trial(rest, best.finish, f"kernels, but none for {node.target}", best.entrant.limit)
        speedup = trials.duel(without, best.entrant, record=False)
        if speedup and speedup.value >= 1:
            trials.log(f"Left out node {node.id}, the winner for {node.target}: the whole model is no faster with it.")
            best, without = without, best
        without.entrant.close()
    best.entrant.close()
    return best
