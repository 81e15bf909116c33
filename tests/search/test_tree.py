from datetime import UTC, datetime

from hypothesis import given
from hypothesis import strategies as st

from kernelgrove.core.types import Interval
from kernelgrove.search.tree import Tree
from kernelgrove.storage.records import Summary


def node(number, parent, reward=0.0, author="playbook", outcome="timed"):
    speedup = Interval(1 + reward, 1, 3) if outcome == "timed" else None
    when = datetime.now(UTC)
    return Summary(number, "t", parent, str(number), author, "", when, 0, reward, when, outcome, 1, speedup)


ROOT = node(0, None, author="original")


def anywhere(family):
    return True


def test_the_best_branch_is_edited_next():
    tree = Tree([ROOT, node(1, 0, 0.2), node(2, 0, 0.6), node(3, 2, 0.3)])
    assert tree.select("playbook", anywhere).id == 2


def test_a_poor_node_does_not_hide_a_good_child():
    tree = Tree([ROOT, node(1, 0, 0.5), node(2, 0, 0, outcome="wrong"), node(3, 2, 0.7)])
    assert tree.select("playbook", anywhere).id == 3


def test_a_family_is_edited_at_its_best_setting():
    tree = Tree([ROOT, node(1, 0, 0.5), node(2, 1, 0.6, "tuner"), node(3, 2, 0.4, "tuner")])
    assert tree.select("claude", anywhere).id == 2
    assert tree.visits(1) == 3


def test_edits_in_flight_spread_over_close_rivals():
    tree = Tree([ROOT, node(1, 0, 0.5), node(2, 0, 0.498)])
    first = tree.select("claude", anywhere)
    assert (first.id, tree.select("claude", anywhere, [first.id]).id) == (1, 2)


def test_widening_sends_the_search_below_a_node_with_many_children():
    nodes = [ROOT, node(1, 0, 0.9)]
    for number in range(2, 40):
        nodes.append(node(number, Tree(nodes).select("playbook", anywhere).id, 0.1))
    assert 4 < sum(made.parent == 1 for made in nodes) < 38


@st.composite
def trees(draw):
    nodes = [ROOT]
    for number in range(1, draw(st.integers(1, 25))):
        outcome = draw(st.sampled_from(["timed", "timed", "wrong", None]))
        reward = draw(st.floats(0, 1)) if outcome == "timed" else 0
        author = draw(st.sampled_from(["playbook", "tuner", "claude"]))
        nodes.append(node(number, draw(st.integers(0, number - 1)), reward, author, outcome))
    return nodes


@given(trees(), st.sets(st.integers(0, 25)), st.sets(st.integers(0, 25)))
def test_selection_finds_an_open_evaluated_node_whenever_there_is_one(nodes, closed, excluded):
    tree = Tree(nodes, excluded.__contains__)
    allowed = [f.best for f in tree.families if f.origin.id not in closed and f.best.outcome]
    allowed = [best for best in allowed if best.id not in excluded]
    chosen = tree.select("playbook", lambda family: family.origin.id not in closed)
    assert chosen in allowed if allowed else chosen is None
    assert tree.visits(0) == sum(made.outcome is not None for made in nodes)


def test_a_very_deep_tree_needs_no_recursion():
    tree = Tree([ROOT, *(node(n, n - 1, outcome="wrong") for n in range(1, 3000))])
    assert tree.family(2999).failures == 2999
    assert tree.select("playbook", lambda family: family.origin.id == 2999).id == 2999
