import errno
import itertools
import json
import threading
import time
from collections import Counter
from dataclasses import replace

import pytest
from samples import GPU, Planted, edit, target, timed, trace
from toy_search import Judge, Offers, grow, in_background, log_of, speed, until

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.types import Evaluation, Interval, Settings, Timing, Verdict
from kernelgrove.search import loop
from kernelgrove.search.bandit import Patience
from kernelgrove.search.memory import Memory
from kernelgrove.search.playbook.fitter import as_fit
from kernelgrove.search.proposers.tuner import Tuner
from kernelgrove.search.review import Review
from kernelgrove.search.submit import submit
from kernelgrove.search.trajectories import trajectories
from kernelgrove.search.winners import winners
from kernelgrove.storage.store import Store

ENDLESS = Patience(free=10**6)
KNOBS = "TILE: Literal[1, 2, 4, 8, 16, 32] = 1\nWARPS: Literal[1, 2, 4, 8] = 1\n"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(loop, "POLL_SECONDS", 0.01)


def hill(candidate):
    tile, warps = (knob.choices.index(knob.value) for knob in candidate.knobs)
    return 4 - 0.3 * abs(tile - 3) - 0.3 * abs(warps - 2)


def best(planted):
    return [node.evaluation.speedup.value for node in winners(planted.store, planted.id)]


def waiting(planted):
    return Review(planted.store, planted.id).waiting()


def test_every_target_gets_a_first_edit_and_the_search_then_ends_by_itself():
    inner = [
        target(name, (f"block.{name}",), share) for name, share in [("attention", 0.6), ("mlp", 0.2), ("norm", 0.05)]
    ]
    store, traced = Store(), trace(target("block", share=0.9), *inner)
    run, judge = store.create_run(Settings("demo")), Judge()
    store.set_trace(run.id, traced)
    loop.search(store, run, traced, [Offers(forever=2), Tuner()], judge)
    names = [name for name, _ in judge.seen]
    assert names[:7] == [*["block"] * 4, "attention", "mlp", "norm"]
    assert len(names) <= 20
    assert Counter(names)["block"] > Counter(names)["norm"]
    assert judge.most_busy == 1
    assert all(node.outcome == "timed" for node in store.summaries(run.id))
    assert "no target is gaining" in store.events(run.id)[-1].text


def test_real_gains_keep_a_target_going_and_noise_does_not():
    def evaluations(step):
        sources = [speed(round(2 * step**n, 4)) for n in range(15)]
        return len(grow(Planted(Store(), target(floor_ms=0.01)), [Offers(block=sources)]).seen)

    assert (evaluations(1.1), evaluations(1.002)) == (15, 11)


def test_a_target_at_its_roofline_leaves_its_budget_to_the_others():
    planted = Planted(Store(), target("done", floor_ms=4.9), target("open"), iterations=10)
    judge = grow(planted, [Offers(forever=2)], patience=ENDLESS)
    assert Counter(name for name, _ in judge.seen) == {"done": 1, "open": 9}
    assert "iterations are spent" in log_of(planted)


def test_a_quick_small_target_leaves_a_slow_large_one_its_first_edit():
    store, traced = Store(), replace(trace(target("layer", share=0.9), target("rope", share=0.05)), device=GPU)
    store.set_trace((run := store.create_run(Settings("demo", iterations=2))).id, traced)

    class Slow(Judge):
        def baseline(self, target):
            until(lambda: target.name == "rope" or self.seen)
            return super().baseline(target)

    loop.search(store, run, traced, [Offers(forever=2)], judge := Slow())
    assert [name for name, _ in judge.seen] == ["rope", "layer"]


def test_a_gpu_overlaps_evaluations_and_keeps_to_the_iterations():
    planted = Planted(Store(), device=GPU, iterations=9)
    judge = grow(planted, [Offers(forever=2)], Judge(seconds=0.3))
    assert len(judge.seen) == 9
    assert judge.most_busy > 1


def test_a_gpu_makes_no_second_edit_before_the_first_is_judged():
    planted, offers = Planted(Store(), device=GPU, iterations=3), Offers(forever=2)
    grow(planted, [offers], Judge(seconds=0.3))
    assert all(brief.tried[1].evaluation for brief in offers.briefs[1:]) and len(offers.briefs) > 1


def test_a_gpu_tries_no_other_recipe_until_the_fit_is_judged():
    def fit(brief):
        time.sleep(0.1)
        return as_fit(Candidate(KNOBS + speed(3)))

    offers = Offers(forever=2, block=[KNOBS + speed(2)])
    judge = grow(Planted(Store(), device=GPU, iterations=5), [offers, Tuner(first=fit)], Judge(seconds=0.1))
    assert judge.seen[1][1].source == KNOBS + speed(3)
    assert all(brief.tried[2].evaluation for brief in offers.briefs[1:]) and len(offers.briefs) > 1


def test_a_target_with_next_to_nothing_at_stake_gets_only_its_first_edit():
    judge = grow(Planted(Store(), target("layer", share=0.5), target("norm", share=0.005)), [Offers(forever=2)])
    assert Counter(name for name, _ in judge.seen)["norm"] == 1


def test_the_log_gives_the_times_that_the_speedup_compares():
    def on_the_card(evaluation):
        return replace(evaluation, timing=Timing(Interval(70, 70, 70), evaluation.timing.wall_ms))

    planted = Planted(Store(), device=GPU, iterations=1)
    grow(planted, [Offers(forever=2)], Judge(lambda _: on_the_card(timed(2))))
    assert "5 ms, 2.00x" in log_of(planted)


def test_the_tuner_finds_the_best_knobs_and_repeats_none():
    planted = Planted(Store())
    judge = grow(planted, [Offers(block=[KNOBS]), Tuner()], Judge(hill), patience=ENDLESS)
    assert len({candidate.digest for _, candidate in judge.seen}) == len(judge.seen) == 24
    assert max(hill(candidate) for _, candidate in judge.seen[:16]) == 4
    assert best(planted) == [4]
    assert all(judge.trusted)


def test_many_devices_are_all_given_work_at_once_none_of_it_twice_and_no_more_than_the_iterations():
    planted, together = Planted(Store(), iterations=17), threading.Barrier(16, timeout=30)

    def beside_the_others(candidate):
        if candidate.source != KNOBS:
            together.wait()
        return hill(candidate)

    judge = grow(planted, [Offers(block=[KNOBS]), Tuner()], Judge(beside_the_others), devices=lambda: 16)
    assert len({candidate.digest for _, candidate in judge.seen}) == len(judge.seen) == 17


def test_new_code_is_first_tuned_to_the_knobs_that_were_best_before():
    planted = Planted(Store(), iterations=4)
    first = planted.add(planted.root, Candidate(KNOBS), timed(2), reward=0.2)
    planted.add(first, Candidate(KNOBS).with_knobs({"TILE": 16, "WARPS": 8}), timed(3), "tuner", reward=0.3)
    planted.add(first, Candidate(KNOBS + "# rewritten"), timed(4), "user", reward=0.5)
    [(_, candidate)] = grow(planted, [Tuner()], Judge(hill)).seen
    assert [knob.value for knob in candidate.knobs] == [16, 8]
    assert "rewritten" in candidate.source


def test_a_duplicate_is_never_evaluated_and_a_broken_proposer_loses_nothing():
    class Repeats:
        name = "playbook"

        def propose(self, brief):
            if brief.target.name == "broken":
                raise RuntimeError("The tape tore.")
            return edit(Candidate(speed(2)))

    planted = Planted(Store(), target("broken"), target("block"))
    assert len(grow(planted, [Repeats()]).seen) == 1
    assert best(planted) == [2]
    assert "The tape tore." in log_of(planted)


def test_an_edit_that_a_full_disk_prevented_is_asked_for_again_by_the_resumed_run():
    class Unlucky(Offers):
        def propose(self, brief):
            raise OSError(errno.ENOSPC, "No space left on device")

    planted = Planted(Store())
    with pytest.raises(OSError, match="No space"):
        grow(planted, [Unlucky()])
    assert len(grow(planted, [Offers(block=[speed(2)])]).seen) == 1


def test_the_search_goes_round_a_first_edit_that_is_wrong():
    planted = Planted(Store())
    grow(planted, [Offers(block=[*(f"wrong = {n}" for n in range(5)), speed(2)])])
    assert best(planted) == [2]


def test_a_resumed_run_evaluates_what_was_left_and_repeats_nothing():
    planted, calls = Planted(Store()), itertools.count()

    def dies_third(candidate):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return Judge.stated(candidate)

    sources = [speed(times) for times in (2, 3, 4, 5)]
    with pytest.raises(KeyboardInterrupt):
        grow(planted, [Offers(block=sources)], Judge(dies_third))
    assert [candidate.source for _, candidate in grow(planted, [Offers(block=sources)]).seen] == sources[2:]


def test_a_search_that_has_ended_does_nothing_when_run_again():
    planted = Planted(Store())
    grow(planted, [Offers(forever=2)])
    assert grow(planted, [Offers(forever=2)]).seen == []


def test_a_resumed_run_has_only_its_remaining_time_but_does_what_a_person_asks():
    planted = Planted(Store(), minutes=0.02)
    grow(planted, [Offers(forever=2)], Judge(seconds=0.05), patience=ENDLESS)
    assert planted.store.searched_seconds(planted.id) >= 1.2
    assert "time is up" in log_of(planted)
    mine = submit(planted.store, planted.root.id, speed(5), {}, author="user", by="me", title="Mine")
    planted.store.decide(mine.id, "branch", "me")
    judge = grow(planted, [Offers(forever=2)], patience=ENDLESS)
    assert judge.trusted == [False, True]
    assert planted.store.summaries(planted.id)[-1].parent == mine.id
    assert grow(planted, [Offers(forever=2)], patience=ENDLESS).seen == []


@pytest.mark.parametrize(
    ("making", "runs"),
    [
        (lambda candidate: replace(edit(candidate), author="playbook"), True),
        (as_fit, True),
        (lambda candidate: replace(edit(candidate), author="tuner"), False),
    ],
)
def test_a_first_edit_or_a_fit_that_was_made_in_time_is_evaluated_after_it(making, runs):
    planted = Planted(Store(), minutes=0.02)
    planted.store.heartbeat(planted.id, 2)
    planted.store.add_node(planted.id, planted.root.target, planted.root.id, making(Candidate(speed(2))))
    assert len(grow(planted, [Offers(forever=3)]).seen) == runs


def test_under_before_run_nothing_runs_unapproved_and_waiting_costs_no_time():
    planted, judge = Planted(Store(), review="before-run", iterations=3), Judge(hill)
    offers, store = Offers(block=["refused = True", KNOBS]), planted.store
    done = in_background(grow, planted, [offers, Tuner()], judge)
    [first] = until(lambda: waiting(planted))
    until(lambda: store.run(planted.id).message == "1 edit waits for approval")
    used = store.searched_seconds(planted.id)
    time.sleep(0.3)
    assert (judge.seen, store.searched_seconds(planted.id)) == ([], used)
    store.decide(first.id, "reject", "me", "No globals, please.")
    [second] = until(lambda: waiting(planted))
    assert "No globals, please." in offers.briefs[-1].hints[0]
    store.decide(second.id, "approve", "me")
    done.result(60)
    assert [node.author for node in store.summaries(planted.id) if node.outcome][1:] == ["playbook", "tuner", "tuner"]


def test_a_run_pauses_goes_on_and_stops():
    planted, judge = Planted(Store()), Judge(seconds=0.02)
    store = planted.store
    done = in_background(grow, planted, [Offers(forever=2)], judge, patience=ENDLESS)
    until(lambda: judge.seen)
    store.request(planted.id, "pause")
    until(lambda: (store.run(planted.id).status, store.run(planted.id).message) == ("paused", ""))
    count, used = len(judge.seen), store.searched_seconds(planted.id)
    time.sleep(0.3)
    assert (len(judge.seen), store.searched_seconds(planted.id)) == (count, used)
    store.request(planted.id, "resume")
    until(lambda: len(judge.seen) > count)
    store.request(planted.id, "stop")
    done.result(60)
    assert "asked to stop" in log_of(planted)


def test_pruned_subtrees_and_pinned_targets_get_no_edits():
    planted = Planted(Store(), target("pinned"), target("block"), iterations=8)
    pinned = planted.add(planted.roots["pinned"], "p", timed(2), reward=0.3)
    pruned = planted.add(planted.roots["block"], "best", timed(5), reward=0.9)
    left = planted.add(pruned, "not evaluated")
    planted.store.decide(pinned.id, "pin", "me")
    planted.store.decide(pruned.id, "prune", "me")
    offers = Offers(forever=2)
    assert len(grow(planted, [offers], patience=ENDLESS).seen) == 6
    assert all(brief.target.name == "block" and pruned not in brief.path for brief in offers.briefs)
    assert planted.store.node(left.id).evaluation is None


def test_a_hint_that_nobody_can_read_is_said_so_once():
    planted = Planted(Store())
    planted.store.decide(planted.root.id, "hint", "me", "Try tiles.")
    for _ in range(2):
        grow(planted, [Tuner()])
    assert log_of(planted).count("no proposer in this run can act on the hint") == 1


class Profiler:
    def __init__(self):
        self.asked = []

    def request(self, node, *, trusted, then):
        self.asked.append(node.evaluation.speedup.value)
        threading.Thread(target=then, args=(node,)).start()


@pytest.mark.parametrize(("fitted", "asked"), [(3, [3]), (1.5, [2])])
def test_a_gpu_profiles_the_playbooks_code_only_once_its_fit_is_judged(fitted, asked):
    proposers = [Offers(block=[KNOBS + speed(2)]), Tuner(first=lambda _: as_fit(Candidate(KNOBS + speed(fitted))))]
    grow(Planted(Store(), device=GPU, iterations=2), proposers, profiler=(profiler := Profiler()))
    assert profiler.asked == asked


def test_each_new_best_is_profiled_without_holding_the_search_up():
    profiler = Profiler()
    grow(Planted(Store()), [Offers(block=[speed(2), speed(1.5), speed(3)])], profiler=profiler)
    assert profiler.asked == [2, 3]


def test_a_second_run_starts_from_the_winner_of_the_first_and_verifies_it_again():
    store = Store()

    def run(**settings):
        planted = Planted(store, **settings)
        proposers = [Memory(store, planted.id), Offers(block=[KNOBS]), Tuner()]
        return planted, grow(planted, proposers, Judge(hill), patience=ENDLESS)

    run()
    second, judge = run(iterations=1)
    assert (best(second), judge.trusted) == ([4], [True])


def test_memory_carries_over_neither_trust_nor_approval_nor_rejected_code():
    store = Store()
    first = Planted(store)
    first.add(first.root, Candidate(speed(2)), timed(2))
    written = first.add(first.root, Candidate(speed(3)), timed(3), "claude", title="Fuse it", reason="One pass.")
    first.add(written, Candidate(speed(4)), timed(4), "tuner")
    refused = first.add(first.root, Candidate(speed(9)), timed(9), "claude", title="Cheat")
    first.add(first.root, "a", Evaluation("wrong", "Overflows in exp."), "claude", title="Skip the maximum")
    store.decide(written.id, "approve", "me")
    store.decide(refused.id, "reject", "me", "Too clever.")
    second, third = Planted(store), Planted(store)
    assert grow(second, [Memory(store, second.id)]).trusted == [False]
    [winner] = winners(store, second.id)
    assert (winner.edit.candidate.source, Review(store, second.id).may_export(winner.id)) == (speed(4), False)
    grow(third, [Memory(store, third.id, only_trusted=True)])
    assert best(third) == [2]
    lessons = "\n".join(Memory(store, second.id).lessons("block"))
    assert all(words in lessons for words in ("Won: Fuse it. One pass.", "Too clever.", "Overflows in exp."))


def test_trajectories_are_strict_json_lines():
    planted = Planted(Store())
    first = planted.add(planted.root, "a", timed(2), prompt="Line\nbreaks\u2028here")
    wrong = planted.add(first, "b", Evaluation("wrong", "No.", verdict=Verdict(False, "No.", float("inf"))))
    planted.store.decide(wrong.id, "reject", "me", "Why not.")
    lines = "\n".join(trajectories(planted.store, planted.id)).splitlines()
    _, second, third = (json.loads(line, parse_constant=pytest.fail) for line in lines)
    assert (second["edit"]["prompt"], second["evaluation"]["speedup"]["value"]) == (first.edit.prompt, 2)
    assert (third["path"], third["decisions"][0]["text"]) == ([planted.root.id, first.id, wrong.id], "Why not.")
