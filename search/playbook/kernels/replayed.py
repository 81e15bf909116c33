"""Lets the original code take over a call that has already written to its cache."""

from typing import Any


class Replayed:
    """An object whose first few method calls have been made: they return the same replies, and do not run again."""

    def __init__(self, target: Any, replies: list[Any]) -> None:
        vars(self).update(_target=target, _replies=replies)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if not callable(found):
            return found
        return lambda *args, **kwargs: self._replies.pop(0) if self._replies else found(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)
