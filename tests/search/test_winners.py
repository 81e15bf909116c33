from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import Planted, target, timed

from kernelgrove.core.types import Evaluation
from kernelgrove.search import bandit
from kernelgrove.search.winners import Nesting, winners
from kernelgrove.storage.store import Store

TARGETS = (
    target("block", share=0.9),
    target("attention", ("block.attention",), share=0.5),
    target("mlp", ("block.mlp",), share=0.3),
)


@pytest.fixture
def planted():
    return Planted(Store(), *TARGETS)


def add(planted, name, speedup, **options):
    return planted.add(planted.roots[name], f"{name} {speedup}", timed(speedup, **options))


def chosen(planted):
    return winners(planted.store, planted.id)


def test_parts_win_until_their_whole_saves_more(planted):
    add(planted, "block", 1.5)
    attention, mlp = add(planted, "attention", 2), add(planted, "mlp", 2)
    assert chosen(planted) == [attention, mlp]
    block = add(planted, "block", 2)
    assert chosen(planted) == [block]
    planted.store.decide(block.id, "pin", "me")
    assert winners(planted.store, planted.id, without=[block.id]) == [attention, mlp]


def test_measured_time_decides_and_noise_is_no_gain(planted):
    planted.add(planted.roots["attention"], "rewarded", timed(1.5), reward=0.9)
    fastest = add(planted, "attention", 2)
    add(planted, "attention", 2.1, spread=0.2)
    add(planted, "mlp", 1.05, spread=0.1)
    planted.add(planted.roots["block"], "triton", Evaluation("untimed", ""))
    assert chosen(planted) == [fastest]


def test_one_unlucky_round_does_not_cost_a_clearly_faster_edit_its_place(planted):
    add(planted, "block", 2.83, spread=0.03)
    faster = add(planted, "block", 3.1, spread=0.15)
    assert chosen(planted) == [faster]


def test_rejected_and_pruned_nodes_do_not_win(planted):
    slow, middle, fast = (add(planted, "block", speedup) for speedup in (2, 3, 4))
    planted.add(middle, "below", timed(5))
    planted.store.decide(middle.id, "prune", "me")
    planted.store.decide(fast.id, "reject", "me")
    assert chosen(planted) == [slow]


def test_a_pin_holds_against_faster_and_overlapping_nodes_until_it_is_lifted(planted):
    block, pinned, _, mlp = (
        add(planted, *pair) for pair in [("block", 9), ("attention", 2), ("attention", 3), ("mlp", 2)]
    )
    planted.store.decide(pinned.id, "pin", "me")
    assert chosen(planted) == [pinned, mlp]
    planted.store.decide(planted.roots["mlp"].id, "pin", "me")
    assert chosen(planted) == [pinned]
    planted.store.decide(block.id, "pin", "me")
    assert chosen(planted) == [block]
    planted.store.decide(block.id, "unpin", "me")
    assert chosen(planted) == [pinned]


PATHS = st.lists(st.sampled_from(["", "a", "b", "a.x", "a.y", "b.x", "a.x.k"]), min_size=1, max_size=2, unique=True)


@given(st.lists(st.tuples(PATHS, st.floats(0, 1)), max_size=7))
def test_no_other_set_of_targets_saves_more(drawn):
    targets = [target(f"t{n}", tuple(paths)) for n, (paths, _) in enumerate(drawn)]
    savings = {t.name: saving for t, (_, saving) in zip(targets, drawn, strict=True)}
    sets = [s for n in range(len(targets) + 1) for s in combinations(targets, n)]
    possible = [{t.name for t in s} for s in sets if not any(a.overlaps(b) for a, b in combinations(s, 2))]
    total, names = Nesting(targets).best(savings)
    assert names in possible
    assert total == pytest.approx(max(sum(savings[name] for name in s) for s in possible))


def test_a_part_has_little_at_stake_once_its_whole_has_won():
    nesting, room = Nesting(TARGETS), {"block": 10, "attention": 10, "mlp": 1.04}
    before = bandit.stakes(nesting, {"block": 1, "attention": 1, "mlp": 1}, room)
    after = bandit.stakes(nesting, {"block": 3, "attention": 1, "mlp": 1}, room)
    assert before["attention"] == pytest.approx(0.45)
    assert before["mlp"] == 0
    assert 0 < after["attention"] < after["block"] / 5


def test_a_target_that_has_passed_its_roofline_still_has_a_stake():
    def stake(speedup):
        return bandit.stakes(Nesting(TARGETS[:1]), {"block": speedup}, {"block": 1.5})["block"]

    assert stake(1.45) == stake(1.55) == 0
    assert 0 < stake(2) < stake(1)


def test_the_diagnosis_chooses_between_tuning_and_rewriting():
    def favourite(bottleneck):
        return max(("playbook", "tuner"), key=lambda name: bandit.index(0.5, bandit.Record(), name, 0, bottleneck))

    assert (favourite("spills"), favourite("bandwidth")) == ("tuner", "playbook")
