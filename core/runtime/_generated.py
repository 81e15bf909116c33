"""Guards run on every call, so they are built as straight-line functions, several times faster than loops."""

import keyword
from collections.abc import Callable
from typing import Any


class Function:
    """Collects the lines of a function. Values reach it by `name`, never as text."""

    def __init__(self, parameters: str = "") -> None:
        self._lines: dict[str, None] = {f"def guard({parameters}):": None}
        self._values: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        self._values[name := f"value_{id(value)}"] = value
        return name

    def literal(self, value: Any) -> str:
        return repr(value) if value is None or type(value) in (bool, int, str) else self.name(value)

    def attribute(self, owner: str, name: str) -> str:
        is_simple = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return f"{owner}.{name}" if is_simple else f"getattr({owner}, {name!r})"

    def local(self, expression: str) -> str:
        name = f"local_{len(self._lines)}"
        self.run(f"{name} = {expression}")
        return name

    def refuse(self, condition: str, reason: str | bool = True) -> None:
        self.run(f"if {condition}: return {reason!r}")

    def run(self, statement: str) -> None:
        """A statement that came before is left out: nothing that it reads has changed since."""
        self._lines.setdefault(statement)

    def build(self) -> Callable[..., Any]:
        exec("\n    ".join([*self._lines, "return None"]), self._values)
        return self._values.pop("guard")  # In a cycle, it would keep replaced modules alive.
