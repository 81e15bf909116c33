"""What passes between a run and its workers. Pickles go in; only JSON comes out."""

from dataclasses import dataclass, field
from typing import Any, Literal

import psutil

STOP, CONTINUE, COUNT_CHILDREN = b"stop", b"continue", b"count"
"""Orders to a keeper. It answers each with a `Report`."""
PACKET_BYTES = 1 << 17


@dataclass(frozen=True)
class Limits:
    """What a worker that runs untrusted code may use, its child processes included."""

    memory_bytes: int = field(default_factory=lambda: psutil.virtual_memory().total // 2)
    disk_bytes: int = 16 << 30
    output_bytes: int = 8 << 20
    processes: int = 64


@dataclass(frozen=True)
class Spawn:
    """An order to the fork server."""

    folder: str
    search_path: tuple[str, ...]
    libraries: tuple[str, ...]
    limits: Limits | None
    confined: bool
    reads: tuple[str, ...]


@dataclass(frozen=True)
class Report:
    """A keeper's word on its worker."""

    children: int = 0
    status: int | None = None
    """Set once the worker has ended: its exit status, or minus the signal."""
    broke: str = ""
    """The limit that it was killed for."""
    output: str = ""
    """The end of what it printed."""


@dataclass(frozen=True)
class Reply:
    kind: Literal["value", "bad input", "error"]
    value: Any
