"""What the store gives back besides the types of `core`."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from kernelgrove.core.errors import BadInput
from kernelgrove.core.types import Author, Interval, Outcome

Request = Literal["pause", "resume", "stop"]


class AlreadyDecided(BadInput):
    """This code has been approved or rejected before, perhaps in another tab."""


@dataclass(frozen=True, slots=True)
class Summary:
    """A node without its code and prompts, for listing big trees."""

    id: int
    target: str
    parent: int | None
    digest: str
    author: Author
    title: str
    created: datetime
    cost: float = 0
    reward: float = 0
    evaluated: datetime | None = None
    outcome: Outcome | None = None
    ms: float | None = None
    """Wall time of one call."""
    speedup: Interval | None = None


@dataclass(frozen=True)
class Event:
    id: int
    at: datetime
    text: str


@dataclass(frozen=True)
class Reply:
    """A model's answer that has been paid for."""

    id: int
    node: int
    """The node that it was asked to edit."""
    step: str
    prompt: str
    text: str
    cost: float
