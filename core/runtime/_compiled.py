"""`torch.compile`, with results that no later call overwrites."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from ._values import copied, holds_objects, tensors_in

_WITHOUT_GRAPHS = {"default": "default", "reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class Compiled:
    """`may_replay` lets the compiler use CUDA graphs of its own, if its mode has them."""

    def __init__(self, function: Callable[..., Any], mode: str, may_replay: bool) -> None:
        self.mode = mode if may_replay else _WITHOUT_GRAPHS[mode]
        self._plain = torch.compile(function, mode=_WITHOUT_GRAPHS[mode])
        self._replaying = torch.compile(function, mode=mode) if self.mode != _WITHOUT_GRAPHS[mode] else None
        self._has_run = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_run:
            return self._run(args, kwargs)
        # On a machine that cannot compile, torch then logs why and runs the function as it is from now on.
        with torch._dynamo.config.patch(suppress_errors=True):
            result = self._run(args, kwargs)
        self._has_run = True
        return result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._replaying is not None and _may_replay((args, kwargs)):
            return copied(self._replaying(*args, **kwargs))
        return self._plain(*args, **kwargs)


def is_main_thread() -> bool:
    """The compiler's CUDA graphs work in no other."""
    return threading.current_thread() is threading.main_thread()


def _may_replay(arguments: Any) -> bool:
    """An object such as a cache would be left holding the graph's own memory."""
    return is_main_thread() and not holds_objects(arguments) and any(t.is_cuda for t in tensors_in(arguments))
