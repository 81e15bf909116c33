"""Writes an evaluation into the store with its reward."""

import re
from dataclasses import replace
from typing import Protocol

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.types import Evaluation, Node, Target
from kernelgrove.search.profiles import Profiler, profile_of
from kernelgrove.search.reward import reward
from kernelgrove.storage.store import Store

_FOLDERS = re.compile(r"""(?<![^\s"'(])/\w[^\n:"']*/(?=[\w.-]+\.(?:py|cpp|h|cu|so)\b)""")
"""A compiler names each file by its whole path, which tells a model nothing but the user's name."""


class Evaluates(Protocol):
    """What the search needs of `profiling.evaluate.Evaluator`."""

    def evaluate(self, target: Target, candidate: Candidate, *, trusted: bool) -> Evaluation: ...

    def baseline(self, target: Target) -> Evaluation: ...


def evaluate(evaluator: Evaluates, target: Target, node: Node, trusted: bool) -> Evaluation:
    if node.parent is None:
        return evaluator.baseline(target)
    return evaluator.evaluate(target, node.edit.candidate, trusted=trusted)


def record(store: Store, target: Target, node: Node, evaluation: Evaluation) -> Node:
    node = replace(node, evaluation=evaluation)
    if node.parent is not None:
        profiles = profile_of(store, node), profile_of(store, store.node(node.parent))
        node = replace(node, reward=reward(target, evaluation, *profiles))
    store.set_evaluation(node.id, evaluation, node.reward)
    return node


def ask_for_profile(store: Store, profiler: Profiler, target: Target, node: Node, trusted: bool) -> None:
    """Returns at once. The reward is worked out again when the profile arrives."""
    if (evaluation := node.evaluation) and evaluation.outcome == "timed":

        def reward_again(_: Node) -> None:
            record(store, target, node, store.node(node.id).evaluation or evaluation)

        profiler.request(node, trusted=trusted, then=reward_again)


def outcome_in_words(evaluation: Evaluation | None) -> str:
    if evaluation is None:
        return "not evaluated yet"
    if evaluation.outcome == "timed" and evaluation.speedup and evaluation.timing:
        speedup, ms = evaluation.speedup, evaluation.timing.compared_ms
        return f"{ms:.4g} ms, {speedup.value:.2f}x ({speedup.low:.2f} to {speedup.high:.2f})"
    return f"{evaluation.outcome}: {_FOLDERS.sub('', evaluation.reason)}"
