"""Sends Triton launches to the interpreter for a while.

TRITON_INTERPRET must be set before Triton is imported, and then rules out compiling. This needs neither.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kernelgrove.profiling.simulator.arithmetic import GpuArithmetic
from kernelgrove.profiling.simulator.compiler import Launch
from kernelgrove.profiling.simulator.memory import CheckedMemory, MemoryFault

_LARGEST_GRID = (2**31 - 1, 65535, 65535)


class _Builder(CheckedMemory, GpuArithmetic):
    pass


@contextlib.contextmanager
def interpreting(*, check_memory: bool = True) -> Iterator[list[Launch]]:
    """Kernels take CPU tensors meanwhile, on one thread. The list gathers the launches, for `compile_for_gpus`."""
    launches: list[Launch] = []
    patches = interpreter._LangPatchScope()
    language = interpreter._LangPatchScope()
    patched: set[int] = set()

    def use_language_of(function: Callable[..., Any]) -> None:
        if id(function.__globals__) not in patched:  # Triton's own call does this every time, and never undoes it.
            patched.add(id(function.__globals__))
            language._changes += patch_lang(function)._changes
            language.set_attr(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))  # For NumPy 2.4.

    def call(helper: JITFunction, *args: Any, **kwargs: Any) -> Any:
        use_language_of(helper.fn)
        return _rewritten(helper.fn)(*args, **kwargs)

    def run(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        launches.append(Launch.of(kernel, args, kwargs))
        if warmup:
            return
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        interpreter.interpreter_builder.begin_launch(kernel.__name__, arguments if check_memory else {})
        executor = interpreter.GridExecutor(
            _rewritten(kernel.fn), kernel.arg_names, _checked(grid), kernel.pre_run_hooks
        )
        try:
            use_language_of(kernel.fn)
            with np.errstate(all="ignore"), torch._C.DisableTorchFunction():
                executor(*args, **kwargs)
        except interpreter.InterpreterError as error:
            raise (error.__cause__ or error) from None
        finally:
            language.restore()
            patched.clear()

    patch_lang = interpreter._patch_lang
    patches.set_attr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
    patches.set_attr(interpreter.interpreter_builder, "__class__", _Builder)
    patches.set_attr(JITFunction, "run", run)
    patches.set_attr(JITFunction, "__call__", call)
    patches.set_attr(JITFunction, "__get__", _as_method)
    patches.set_attr(Autotuner, "do_bench", property(lambda _: _run_once))
    try:
        yield launches
    finally:
        patches.restore()


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _as_method(function: JITFunction, instance: Any, owner: type | None = None) -> Any:
    """For `x.sum()`, which the compiler binds by itself."""
    return types.MethodType(function, instance) if isinstance(instance, tl.tensor) else function


def _run_once(launch: Callable[[], None], **_: Any) -> list[float]:
    """Autotuning has no times here, but each configuration runs, with the side effects that it has on a GPU."""
    launch()
    return [1.0, 1.0, 1.0]


def _checked(grid: Any) -> Callable[[dict[str, Any]], tuple[int, ...]]:
    def sizes(arguments: dict[str, Any]) -> tuple[int, ...]:
        scalars = {name: a for name, a in arguments.items() if isinstance(a, tl.tensor) and not a.dtype.is_ptr()}
        plain = arguments | {name: scalar.handle.data.item() for name, scalar in scalars.items()}
        found = tuple(grid(plain) if callable(grid) else grid)
        if any(size > most for size, most in zip(found, _LARGEST_GRID, strict=False)):
            raise MemoryFault(f"the grid {found} is larger than CUDA's limit of {_LARGEST_GRID}")
        return found

    return sizes
