"""What the search must know of a proposer that calls a model."""

from typing import Protocol, runtime_checkable

from kernelgrove.core.errors import KernelgroveError
from kernelgrove.search.proposers.base import Proposer


@runtime_checkable
class Paid(Proposer, Protocol):
    """Its calls are slow and use none of this machine, so they overlap with evaluations and with each other."""

    parallel: int

    def unfinished(self) -> list[int]:
        """The nodes for which an earlier process paid for a reply that never became an edit."""

    def close(self) -> None:
        """Starts no further call. Returns at once."""


class Retired(KernelgroveError):
    """The proposer can do no more in this run. The search goes on with the others."""
