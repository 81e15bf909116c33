"""The one interface of all proposers."""

from dataclasses import dataclass
from typing import Protocol

from kernelgrove.core.types import Device, Edit, Node, Target


@dataclass(frozen=True)
class Brief:
    """What a proposer knows when it is asked to edit a node."""

    target: Target
    device: Device
    path: tuple[Node, ...]
    """From the root to the node to edit."""
    tried: tuple[Node, ...] = ()
    """Every node of the target's tree, those still being evaluated too."""
    hints: tuple[str, ...] = ()

    @property
    def parent(self) -> Node:
        return self.path[-1]

    @property
    def siblings(self) -> tuple[Node, ...]:
        return tuple(node for node in self.tried if node.parent == self.parent.id)


class Proposer(Protocol):
    name: str

    def propose(self, brief: Brief) -> Edit | None:
        """One more edit of `brief.parent`, or None if there is no more to try there. May block; any thread may call."""
