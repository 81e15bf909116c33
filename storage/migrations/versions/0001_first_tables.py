"""The first tables."""

from typing import Any

from alembic import op
from sqlalchemy import Column, Float, ForeignKey, Integer, LargeBinary, String

revision = "0001"
down_revision = None


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names]


def _key(kind: Any, name: str) -> Column[Any]:
    return Column(name, kind, primary_key=True)


def _run(**options: Any) -> Column[str]:
    return Column("run", String, ForeignKey("runs.id", ondelete="CASCADE"), nullable=False, **options)


def upgrade() -> None:
    op.create_table(
        "runs",
        _key(String, "id"),
        *_required(String, "settings", "status", "message", "owner"),
        *_required(Float, "created", "heartbeat", "searched_seconds"),
        *_optional(String, "request", "device", "trace", "result"),
    )
    op.create_table("texts", _run(primary_key=True), _key(String, "hash"), *_required(LargeBinary, "content"))
    op.create_table(
        "targets",
        _run(primary_key=True),
        _key(String, "name"),
        Column("computation", String, nullable=False, index=True),
    )
    op.create_table(
        "nodes",
        _key(Integer, "id"),
        _run(index=True),
        *_optional(Integer, "parent"),
        *_required(String, "target", "digest", "author", "title"),
        *_required(Float, "created", "cost", "reward"),
        *_optional(Float, "evaluated", "ms", "speedup", "speedup_low", "speedup_high"),
        *_optional(String, "outcome", "evaluation"),
        *_required(String, "edit"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "decisions",
        _key(Integer, "id"),
        _run(index=True),
        *_required(Integer, "node"),
        *_required(String, "digest", "action", "by", "text"),
        *_required(Float, "at"),
    )
    op.create_table(
        "attachments",
        Column("node", Integer, ForeignKey("nodes.id", ondelete="CASCADE"), primary_key=True),
        _key(String, "kind"),
        *_required(String, "hash"),
    )
    op.create_table(
        "measurements",
        _run(primary_key=True),
        _key(String, "name"),
        *_required(Float, "at"),
        *_required(String, "measurement"),
    )
    op.create_table(
        "events", _key(Integer, "id"), _run(index=True), *_required(Float, "at"), *_required(String, "text")
    )
    op.create_table(
        "calls",
        _key(Integer, "id"),
        _run(index=True),
        *_required(Integer, "node"),
        *_required(String, "step"),
        *_required(Float, "held", "cost"),
        *_optional(String, "prompt", "reply"),
    )
