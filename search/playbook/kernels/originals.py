"""Reaches a function of the model's own code, for a candidate that leaves it as it is."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


def function_beside(module: nn.Module, name: str) -> Callable[..., Any]:
    """The function that the module's `forward` knows by this name, wherever its file was imported from."""
    return inspect.unwrap(type(module).forward).__globals__[name]
