"""The tables. A change here needs a migration in `migrations/versions`, and `database.REVISION` set to it.

Times are seconds since the epoch. Everything hangs from a run, and goes when the run is deleted.
"""

from typing import Any

from sqlmodel import Field, SQLModel


def _part_of(key: str, **options: Any) -> Any:
    return Field(foreign_key=key, ondelete="CASCADE", **options)


class RunRow(SQLModel, table=True):
    __tablename__ = "runs"

    id: str = Field(primary_key=True)
    settings: str
    status: str
    created: float
    message: str = ""
    owner: str = ""
    heartbeat: float = 0
    request: str | None = None
    searched_seconds: float = 0
    device: str | None = None
    trace: str | None = None
    """The hash of a text."""
    result: str | None = None


class TextRow(SQLModel, table=True):
    """Large text by content hash: a thousand settings of one kernel store that kernel once."""

    __tablename__ = "texts"

    run: str = _part_of("runs.id", primary_key=True)
    hash: str = Field(primary_key=True)
    content: bytes


class TargetRow(SQLModel, table=True):
    __tablename__ = "targets"

    run: str = _part_of("runs.id", primary_key=True)
    name: str = Field(primary_key=True)
    computation: str = Field(index=True)


class NodeRow(SQLModel, table=True):
    __tablename__ = "nodes"
    __table_args__ = ({"sqlite_autoincrement": True},)  # A link to a deleted node must never open another.

    id: int = Field(default=None, primary_key=True)
    run: str = _part_of("runs.id", index=True)
    target: str
    parent: int | None
    digest: str
    author: str
    title: str
    created: float
    cost: float
    reward: float = 0
    evaluated: float | None = None
    outcome: str | None = None
    ms: float | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    edit: str
    """The edit as JSON, with hashes in place of its files, its prompt and its reply."""
    evaluation: str | None = None


class DecisionRow(SQLModel, table=True):
    __tablename__ = "decisions"

    id: int = Field(default=None, primary_key=True)
    run: str = _part_of("runs.id", index=True)
    node: int
    digest: str
    action: str
    by: str
    at: float
    text: str


class AttachmentRow(SQLModel, table=True):
    __tablename__ = "attachments"

    node: int = _part_of("nodes.id", primary_key=True)
    kind: str = Field(primary_key=True)
    hash: str


class MeasurementRow(SQLModel, table=True):
    __tablename__ = "measurements"

    run: str = _part_of("runs.id", primary_key=True)
    name: str = Field(primary_key=True)
    at: float
    measurement: str


class EventRow(SQLModel, table=True):
    __tablename__ = "events"

    id: int = Field(default=None, primary_key=True)
    run: str = _part_of("runs.id", index=True)
    at: float
    text: str


class CallRow(SQLModel, table=True):
    """One call to a model, written before it is sent."""

    __tablename__ = "calls"

    id: int = Field(default=None, primary_key=True)
    run: str = _part_of("runs.id", index=True)
    node: int
    step: str
    held: float
    """What it may have cost beyond `cost`: everything while in flight, and still something if its stream was cut."""
    cost: float = 0
    prompt: str | None = None
    reply: str | None = None
