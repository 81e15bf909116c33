"""Which finishes are tried and kept, with a table of times in place of workers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import samples
from samples import CPU, GPU, Planted

from kernelgrove.core.types import Interval, Measurement
from kernelgrove.profiling.model.check import Character
from kernelgrove.profiling.model.field import Entrant, Served
from kernelgrove.search.finishes import fastest_first
from kernelgrove.search.trials import Trials
from kernelgrove.storage.store import Store

MODEL, TARGETS, GRAPH = "kernels + compiled model", "kernels + compiled targets", "kernels + graph"


class Tabled(Trials):
    """Stock takes 10 ms. A finish that is not in the table fails to set up."""

    def __init__(self, device, times, best="default", loose=0.5, generates=False):
        self.planted = planted = Planted(Store(), samples.target("a"), samples.target("b"), device=device)
        self.nodes = [planted.add(root, name, samples.timed(2)) for name, root in planted.roots.items()]
        check = SimpleNamespace(character=lambda: Character((), False, "", generates))
        baselines = SimpleNamespace(field=SimpleNamespace(device=device), check=check, best=Entrant(best, best))
        baselines.compiles, self.loose_share = True, lambda trial: loose
        self.whole_calls = {"replayed": 1}
        baselines.measurement = lambda mode: Measurement(mode, samples.timed(1).timing)
        baselines.wait, baselines.ranking = lambda: (), [baselines.best]
        super().__init__(planted.store, planted.run, planted.trace, baselines)
        self.times, self.tried = {best: 10} | times, []

    def ready(self, trials):
        self.tried += [trial.entrant.name for trial in trials]
        return [trial for trial in trials if trial.entrant.name in self.times]

    def served(self, trial):
        return Served({}, {}, self.whole_calls)

    def duel(self, trial, rival, record=True):
        ratio = self.times[rival.name] / self.times.get(trial.entrant.name, 1000)
        return Interval(ratio, ratio * 0.97, ratio * 1.03)

    def offers(self, inside=0.45):
        return list(fastest_first(self, self.trial(self.nodes), {"": 1, "a": inside, "b": inside}))


@pytest.mark.parametrize(
    ("plain_ms", "inside", "tried"),
    [(5, 0.45, []), (5, 0.2, [MODEL]), (9, 0.45, [MODEL]), (12, 0.45, [MODEL, TARGETS])],
)
def test_a_cpu_compiles_only_where_that_could_pay(plain_ms, inside, tried):
    trials = Tabled(CPU, {"kernels": plain_ms})
    trials.offers(inside)
    assert trials.tried == tried


def test_a_gpu_offers_the_fastest_finish_and_then_those_that_it_beat():
    tuned = f"{MODEL} + graph (max-autotune)"
    times = {"kernels": 12, GRAPH: 10, f"{MODEL} + graph": 9, f"{TARGETS} + graph": 9.95, tuned: 8}
    offers = Tabled(GPU, times, best="max-autotune").offers()
    assert [trial.entrant.name for trial in offers] == [tuned, f"{MODEL} + graph", GRAPH, "kernels"]


def test_a_plan_that_is_far_ahead_of_max_autotune_is_not_tuned_for_minutes():
    trials = Tabled(GPU, {"kernels": 12, GRAPH: 6, f"{MODEL} + graph": 5}, best="max-autotune")
    trials.offers()
    assert trials.tried == [GRAPH, f"{TARGETS} + graph", f"{MODEL} + graph"]


def test_a_finish_has_time_to_compile_when_the_default_mode_was_not_asked_for():
    trials = Tabled(GPU, {"kernels": 12, GRAPH: 6})
    trials.baselines.measurement = lambda mode: Measurement(mode, setup_seconds=100 * (mode == "reduce-overhead"))
    assert trials.offers()[0].entrant.limit == 200


@pytest.mark.parametrize(
    ("times", "tried"),
    [({"kernels": 12, GRAPH: 6}, [GRAPH]), ({"kernels": 12}, [GRAPH, f"{MODEL} (reduce-overhead)", TARGETS])],
)
def test_a_gpu_compiles_a_tight_plan_only_if_it_has_no_graph(times, tried):
    trials = Tabled(GPU, times, loose=0.05)
    trials.offers()
    assert trials.tried == tried


def test_graphs_of_only_the_parts_face_the_compilers_own_graphs():
    trials = Tabled(GPU, {"kernels": 12, GRAPH: 6}, loose=0.05)
    trials.whole_calls["it could not be captured"] = 1
    trials.offers()
    assert trials.tried == [GRAPH, f"{MODEL} (reduce-overhead)", f"{TARGETS} + graph"]


def test_generation_that_replays_is_not_compiled():
    trials = Tabled(GPU, {"kernels": 12, GRAPH: 6}, generates=True)
    trials.offers()
    assert trials.tried == [GRAPH]


def test_targets_are_compiled_when_the_whole_model_cannot_be():
    offers = Tabled(GPU, {"kernels": 12, GRAPH: 6, f"{TARGETS} + graph": 5}).offers()
    assert offers[0].entrant.name == f"{TARGETS} + graph"


@pytest.mark.parametrize(("share", "kept"), [(0.02, ["a", "b"]), (0.3, ["a"])])
def test_a_graph_is_not_timed_without_a_winner_too_small_to_show(share, kept):
    trials = Tabled(GPU, {"kernels": 12, GRAPH: 6, "kernels, but none for b": 5.99}, loose=0)
    trials.targets["b"] = replace(trials.targets["b"], share=share)
    trials.nodes[1] = replace(trials.nodes[1], evaluation=samples.timed(1.1))
    assert [node.target for node in trials.offers()[0].nodes] == kept


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_winner_that_does_not_help_is_dropped_unless_it_is_pinned(is_pinned):
    trials = Tabled(CPU, {"kernels": 5, "kernels, but none for b": 4.5})
    if is_pinned:
        trials.store.decide(trials.nodes[1].id, "pin", "tester")
    assert [node.target for node in trials.offers()[0].nodes] == (["a", "b"] if is_pinned else ["a"])
