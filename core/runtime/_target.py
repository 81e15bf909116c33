"""A faster `forward`, with the guards under which it was verified."""

import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from ._arguments import argument_check
from ._facts import Survey, class_name, difference

Forward = Callable[..., Any]

# A module that differs only in these may fit later, or its owner should hear why it does not.
_PASSING = ("training", "dtype", "layout", "bytecode")


class Target:
    """`name` is the module of this package that defines `forward`, and maybe `prepare` and `serves`."""

    def __init__(self, name: str, guards: Mapping[str, Any], wrap: Callable[[Forward], Forward] | None = None) -> None:
        self.name, self.guards, self._wrap = name, guards, wrap
        self.kind: str = guards["facts"]["class:"]
        self.paths: Sequence[str] = guards["paths"]
        self.check = argument_check(guards)
        self.forward: Any = None
        self.plain_forward: Any = None
        self.prepare: Forward | None = None
        self.serves: Forward | None = None
        self._failure: str | None = None

    def load(self) -> str | None:
        """Imports the kernels, or says why they cannot be used on this machine."""
        if self.forward is None and self._failure is None:
            try:
                code = importlib.import_module(f".{self.name}", __package__)
                self.prepare, self.serves = getattr(code, "prepare", None), getattr(code, "serves", None)
                self.plain_forward = code.forward
                self.forward = self._wrap(code.forward) if self._wrap else code.forward
            except Exception as error:
                self._failure = f"importing it raised {type(error).__name__}: {error}"
        return self._failure

    def find(self, model: nn.Module) -> list[str]:
        """The paths of the modules to patch. Facts decide; the paths that were verified only break ties."""
        alike = {path: module for path, module in model.named_modules() if class_name(type(module)) == self.kind}
        fitting = [path for path, module in alike.items() if not difference(self.guards, Survey(module), _PASSING)]
        usual = {_pattern(path) for path in self.paths}
        in_place = [path for path in alike if _pattern(path) in usual]
        # Where nothing fits, the modules in the usual place are patched so that each call can say why.
        return [path for path in fitting if path in in_place] or fitting or in_place

    def __reduce__(self) -> tuple[Any, ...]:
        return Target, (self.name, self.guards, self._wrap)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Target":
        return self


def _pattern(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)
