"""The context of a capture: it rewrites what a CUDA graph cannot hold, and leaves the rest as an eager call has it."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.jit._state import _try_get_jit_cached_function
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily, has_torch_function

from ._code import MASKING
from ._host import Scalars, Tables
from ._rehearsal import Rehearsal
from ._tally import Tally


@contextmanager
def capturable(tally: Tally, branches: bool = True) -> Iterator[None]:
    """Without `branches`, only those that choose whether to make a mask are captured."""
    rehearsal = tally.rehearsal if tally.rehearsal is not None and tally.rehearsal.is_mine() else None
    with ExitStack() as stack:
        if rehearsal is not None:
            stack.enter_context(scripts_as_python())
            stack.enter_context(mock.patch("torch.overrides.has_torch_function", _has_other_override))
            if is_tracing := getattr(sys.modules.get(MASKING), "is_tracing", None):
                stack.enter_context(mock.patch(f"{MASKING}.is_tracing", _unless_unmasked(is_tracing, tally)))
        with _Rewriting(rehearsal, branches):
            yield


class _Rewriting(TorchFunctionMode):
    """Copies from the host, and branches: rotary embeddings for long texts branch on the largest position."""

    allows_kernels = True

    def __init__(self, rehearsal: Rehearsal | None, branches: bool) -> None:
        super().__init__()
        self.rehearsal, self._branches = rehearsal, branches
        self._host = Scalars() if rehearsal is None else Tables(rehearsal)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # Whatever is read before this becomes a guard of the compiled code.
            return function(*args, **kwargs)
        rehearsal = self.rehearsal
        if function is Tensor.__bool__ and rehearsal is not None and args[0].device == rehearsal.device:
            caller = sys._getframe(1)
            if self._branches or caller.f_globals.get("__name__") == MASKING:
                return rehearsal.branch(args[0], (caller.f_code, caller.f_lasti))
        return self._host.call(function, args, kwargs)


def _has_other_override(values: Any) -> bool:
    """Under any mode torch's attention layers leave their fused path, whose strides and padded rows are different."""
    if torch.compiler.is_compiling() or not isinstance(_get_current_function_mode(), _Rewriting):
        return has_torch_function(values)
    with _pop_mode_temporarily():
        return has_torch_function(values)


def _unless_unmasked(is_tracing: Callable[..., bool], tally: Tally) -> Callable[..., bool]:
    """Under capture Transformers makes every mask, since it cannot look at the padding. Here it can, with a proof."""
    rehearsal = tally.rehearsal

    def answer(tensor: Any = None) -> bool:
        if torch.compiler.is_compiling() or not rehearsal.is_mine():
            return is_tracing(tensor)
        if tensor is None:
            return False
        caller = sys._getframe(1)
        place: Hashable = caller.f_code, caller.f_lasti
        is_plain = tally.step is None and rehearsal.is_uniform(tensor, place)  # A step's padding changes each time.
        return not is_plain and is_tracing(tensor)

    return answer


def scripts_as_python() -> AbstractContextManager[Any]:
    """A mode cannot see into TorchScript. A traced function stays as it is, since its Python may do more."""
    compiled = torch.jit.ScriptFunction.__call__

    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        source = getattr(script, "_torchdynamo_inline", None)
        if source and _try_get_jit_cached_function(source):
            return source(*args, **kwargs)
        return compiled(script, *args, **kwargs)

    return mock.patch.object(torch.jit.ScriptFunction, "__call__", call)
