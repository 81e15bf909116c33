"""Monte Carlo tree search over one target's edits.

The tuner's edits change no code, so a node and its tuned descendants are one vertex, a family, which its best member
stands for. Evaluation is close to deterministic and only the best result is kept, so a subtree is worth its highest
reward and not its mean.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kernelgrove.storage.records import Summary

EXPLORATION = 0.03
"""As a share of the best reward so far."""
WIDTH, WIDENING = 2, 0.75
"""A family that a proposer has passed through n times may get WIDTH * n ** WIDENING edits from it."""


@dataclass
class Family:
    origin: Summary
    best: Summary
    parent: "Family | None"
    children: list["Family"] = field(default_factory=list)
    edits: Counter[str] = field(default_factory=Counter)
    """The edits made of its members, by author. Those not evaluated yet count too: that is the virtual loss."""

    @property
    def failures(self) -> int:
        """How many families in a row, ending with this one, have no right member."""
        count, family = 0, self
        while family.parent and family.best.outcome not in ("timed", "untimed"):
            count, family = count + 1, family.parent
        return count


class Tree:
    def __init__(self, nodes: Iterable[Summary], excluded: Callable[[int], bool] = lambda node: False) -> None:
        """`nodes` are oldest first. An excluded node counts as tried, and is the last to stand for its family."""
        self.nodes = {node.id: node for node in nodes}
        self.families: list[Family] = []
        self._family: dict[int, Family] = {}
        self._visits: Counter[int] = Counter()
        self._excluded = excluded
        for node in self.nodes.values():
            self._place(node)
        for node in reversed(self.nodes.values()):
            self._visits[node.id] += node.outcome is not None
            if node.parent is not None:
                self._visits[node.parent] += self._visits[node.id]

    def _place(self, node: Summary) -> None:
        above = None if node.parent is None else self._family[node.parent]
        if above:
            above.edits[node.author] += 1
        if above and node.author == "tuner":
            self._family[node.id] = above
            above.best = max(above.best, node, key=self._merit)
            return
        self._family[node.id] = family = Family(node, node, above)
        self.families.append(family)
        if above:
            above.children.append(family)

    def _merit(self, node: Summary) -> tuple[bool, bool, float, float]:
        speedup = node.speedup.value if node.speedup else 0
        return not self._excluded(node.id), node.outcome == "timed", node.reward, speedup

    def family(self, node: int) -> Family:
        return self._family[node]

    def visits(self, node: int) -> int:
        """The evaluations in this node's subtree, its own included."""
        return self._visits[node]

    def select(self, author: str, is_open: Callable[[Family], bool], in_flight: Iterable[int] = ()) -> Summary | None:
        """The node that this author should edit next. `in_flight` are the nodes that it is editing now."""
        flying = Counter(self._family[node].origin.id for node in in_flight)
        edits = {family.origin.id: family.edits[author] + flying[family.origin.id] for family in self.families}
        passes: dict[int, int] = defaultdict(int)
        value: dict[int, float] = {}  # Only of subtrees that hold something open.
        opened = {f.origin.id for f in self.families if f.best.outcome and not self._excluded(f.best.id) and is_open(f)}
        for family in reversed(self.families):
            key, below = family.origin.id, [child.origin.id for child in family.children]
            passes[key] = edits[key] + sum(passes[child] for child in below)
            rewards = [value[child] for child in below if child in value]
            if rewards := [*rewards, family.best.reward] if key in opened else rewards:
                value[key] = max(rewards)
        if not value:
            return None
        weight = EXPLORATION * max(*value.values(), 0.05)

        def bound(reward: float, tries: int, total: int) -> float:
            return reward + weight * math.sqrt(math.log(2 + total) / (1 + tries))

        family = self.families[0]
        while True:
            key = family.origin.id
            options = [
                (bound(value[child.origin.id], passes[child.origin.id], passes[key]), child)
                for child in family.children
                if child.origin.id in value
            ]
            if key in opened and edits[key] < WIDTH * (1 + passes[key]) ** WIDENING:
                options.append((bound(family.best.reward, edits[key], passes[key]), family))
            if (chosen := max(options, key=lambda option: option[0])[1] if options else family) is family:
                return family.best
            family = chosen
