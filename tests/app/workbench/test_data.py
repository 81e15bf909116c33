from datetime import UTC, datetime, timedelta

import pytest
import samples
from hypothesis import given
from hypothesis import strategies as st

from kernelgrove.app import words
from kernelgrove.app.workbench.data.counters import lined_up, rooflines
from kernelgrove.app.workbench.data.layout import positions, thinned
from kernelgrove.app.workbench.data.progress import best_so_far
from kernelgrove.app.workbench.data.standing import fault, files, routine
from kernelgrove.app.workbench.data.time_spent import Slice, time_spent
from kernelgrove.core.candidate import Candidate
from kernelgrove.core.types import Evaluation, Interval, Node
from kernelgrove.profiling.nsight.samples import sample_profile
from kernelgrove.search.playbook import library
from kernelgrove.storage.records import Summary

BEGAN = datetime(2027, 1, 1, tzinfo=UTC)
MODULE_MS = {"": 20, "layers.0": 8, "layers.0.mlp": 6, "layers.1": 8, "layers.1.mlp": 6, "head": 3}
TREES = st.lists(st.integers(0, 1000), max_size=60).map(
    lambda picks: [summary(0, None), *(summary(n, pick % n, reward=pick / 1000) for n, pick in enumerate(picks, 1))]
)


def summary(number, parent, speedup=None, target="block", **fields):
    speedup = speedup and Interval(speedup, speedup, speedup)
    return Summary(number, target, parent, "", "playbook", "", BEGAN, speedup=speedup, **fields)


def test_like_layers_are_one_slice_under_their_nearest_timed_ancestor():
    assert time_spent(MODULE_MS, ["head"]) == [
        Slice("", None, 20),
        Slice("head", "", 3, replaced=True),
        Slice("layers.*", "", 16),
        Slice("layers.*.mlp", "layers.*", 12),
    ]


def test_the_leaves_of_a_sequential_stay_apart():
    assert [part.label for part in time_spent({"": 5, "0": 3, "1": 2})] == ["model", "0", "1"]


def test_no_module_is_drawn_smaller_than_its_parts():
    assert [part.ms for part in time_spent({"": 5, "a": 3, "a.b": 4, "c": 2})] == [6, 4, 2, 4]


def test_best_so_far_follows_the_order_of_evaluation_and_counts_what_failures_cost():
    def at(seconds):
        return {"evaluated": BEGAN + timedelta(seconds=seconds), "cost": 0.5}

    nodes = [summary(1, None, 1, **at(1)), summary(2, 1, 3, **at(4)), summary(3, 1, 2, **at(2))]
    nodes += [summary(4, 1, **at(3)), summary(5, 1, 2.5, **at(5)), summary(6, 1)]
    steps = [(s.seconds, s.dollars, s.candidates, s.speedup) for s in best_so_far(nodes, BEGAN)["block"]]
    assert steps == [(1, 0.5, 0, 1), (2, 1, 1, 2), (4, 2, 3, 3), (5, 2.5, 4, 3)]


@given(TREES)
def test_no_two_nodes_are_drawn_in_one_place_and_each_lies_one_below_its_parent(nodes):
    placed = positions(nodes)
    assert len(set(placed.values())) == len(nodes)
    assert all(placed[node.id][1] == placed[node.parent][1] + 1 for node in nodes[1:])


@given(TREES)
def test_a_thinned_tree_is_a_tree_with_the_best_and_the_newest_node(nodes):
    kept = thinned(nodes, 5)
    assert all(node.parent in {None, *(other.id for other in kept)} for node in kept)
    assert nodes[-1] in kept and max(node.reward for node in kept) == max(node.reward for node in nodes)


@pytest.mark.parametrize(
    ("reason", "line"),
    [
        ("NameError: y (block.py, line 3: `return y`)", ("block.py", 3)),
        ("_cpp.py, line 9 failed: /tmp/x/norm_cpu.cpp:12:5: error: expected ;", ("kernels/norm_cpu.cpp", 12)),
        ("The result is wrong.", None),
    ],
)
def test_a_failure_points_at_the_candidates_own_line(reason, line):
    edit = samples.edit(Candidate("", {"norm_cpu.cpp": ""}))
    node = Node(1, "run", "block", None, edit, BEGAN, Evaluation("error", reason))
    assert fault(node, files(node)) == line


def test_a_playbook_kernel_is_set_aside_only_while_nobody_has_changed_it():
    path, shipped = "kernels/rms_norm.py", library.files()["rms_norm.py"]
    assert routine({}, {"block.py": "", path: shipped}) == {path}
    assert routine({}, {path: shipped + "import os"}) == routine({path: "other"}, {path: shipped}) == set()


def test_recorded_kernels_lie_under_their_rooflines_and_stalls_are_ranked_across_both():
    kernels = {kernel.name: kernel for kernel in sample_profile().kernels}
    lines = rooflines(kernels)
    assert "uncoalesced" not in lines
    assert (
        lines["rms_norm"].intensity < lines["rms_norm"].roof[1][0]
        and lines["matmul"].intensity > lines["matmul"].roof[1][0]
    )
    assert 0.8 < lines["matmul"].teraflops / lines["matmul"].roof[-1][1] < 1
    pair = {name: kernels[name] for name in ("matmul", "matmul_spills")}
    assert lined_up(pair, lambda kernel: kernel.stalls, top=2).labels == ["lg throttle", "long scoreboard"]


def test_figures_keep_three_digits_across_their_units():
    assert list(map(words.duration, (0.0204, 0.99996, 2.5, 120.4, 999.7))) == [
        "20.4 µs",
        "1.00 ms",
        "2.50 ms",
        "120 ms",
        "1.00 s",
    ]
    assert list(map(words.size, (0, 999_700, 2.97e9))) == ["0 B", "1 MB", "2.97 GB"]
