"""Chooses the nodes that go into the model: by measured time, never by reward."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache

from kernelgrove.core.types import Node, Target
from kernelgrove.search.review import Review
from kernelgrove.storage.records import Summary
from kernelgrove.storage.store import Store

LEAST_SAVING = 0.002
"""Of the model's time. Less is worth neither a thorough verification nor a reviewer's reading."""


class Nesting:
    """Which targets cannot be replaced together."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = {target.name: target for target in targets}
        self.overlaps = {a.name: frozenset(b.name for b in targets if b is not a and a.overlaps(b)) for a in targets}

    def best(self, savings: Mapping[str, float]) -> tuple[float, frozenset[str]]:
        """The greatest total that targets which do not overlap can save, and those targets."""

        @cache
        def among(names: frozenset[str]) -> tuple[float, frozenset[str]]:
            pivot = max(sorted(names), key=lambda name: len(self.overlaps[name] & names), default=None)
            if pivot is None or not self.overlaps[pivot] & names:
                return sum(savings[name] for name in sorted(names)), names
            total, chosen = among(names - self.overlaps[pivot] - {pivot})
            return max((total + savings[pivot], chosen | {pivot}), among(names - {pivot}), key=lambda plan: plan[0])

        return among(frozenset(name for name, saving in savings.items() if saving > 0))

    def held(self, review: Review) -> tuple[dict[str, Summary], set[str]]:
        """The pinned edits, and the targets that pins leave no choice in. Of two that overlap, the later pin holds."""
        chosen: dict[str, Summary] = {}
        closed = set(review.pins)
        for name, node in reversed(review.pins.items()):
            if node.parent is not None and node.outcome == "timed" and not self.overlaps[name] & chosen.keys():
                chosen[name] = node
                closed |= self.overlaps[name]
        return chosen, closed


def speedup(node: Summary | None) -> float:
    return node.speedup.value if node and node.speedup else 1


def saving(target: Target, times_faster: float) -> float:
    """As a share of the whole model's eager time."""
    return target.share * (1 - 1 / times_faster)


def contenders(review: Review, target: str) -> list[Summary]:
    """A target's edits that beat its own code, best first."""
    edits = (node for node in review.nodes.values() if node.target == target and node.parent is not None)
    gains = {node.id: node.speedup for node in edits if node.outcome == "timed" and node.speedup}
    faster = (node for node in gains if gains[node].low > 1 and not review.is_excluded(node))
    return [review.nodes[node] for node in sorted(faster, key=lambda node: gains[node].cautious, reverse=True)]


def winners(store: Store, run: str, without: Collection[int] = ()) -> list[Node]:
    """The pinned nodes, and beside them the set that saves most. Worthiest target first, and none of `without`."""
    trace, review = store.trace(run), Review(store, run, without)
    nesting = Nesting(trace.targets if trace else ())
    chosen, closed = nesting.held(review)
    best = {name: nodes[0] for name in nesting.targets.keys() - closed if (nodes := contenders(review, name))}
    savings = {name: saving(nesting.targets[name], speedup(node)) for name, node in best.items()}
    _, names = nesting.best({name: saved for name, saved in savings.items() if saved > LEAST_SAVING})
    chosen |= {name: best[name] for name in names}
    return [store.node(chosen[name].id) for name in nesting.targets if name in chosen]
