"""What launchers would do on a card that is not here, with tensors on the meta device."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._pytree import tree_map
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelgrove.profiling.simulator import Launch, compile_for_gpus, interpreting
from kernelgrove.profiling.simulator.compiler import SHARED_BYTES
from kernelgrove.search.playbook.kernels import _triton

_CARDS = {80: (108, 163), 86: (82, 99), 90: (132, 227), 120: (170, 99)}
"""The processors and the KB of shared memory of an A100, an RTX 3090, an H100 and an RTX 5090."""


@contextmanager
def planning(capability=80):
    """Gathers each Triton launch with its grid. Nothing runs."""
    launches, (processors, kilobytes) = [], _CARDS[capability]

    def note(kernel, *args, grid, warmup, **kwargs):
        launches.append((Launch.of(kernel, args, kwargs), grid))

    card = _triton.Card(capability // 10, processors, kilobytes << 10)
    with patch.object(JITFunction, "run", note), patch.object(_triton, "_ASSUMED", card):
        yield launches


def compiled_on(capability, call):
    """The kernels that `call` would choose there. It raises if they need more shared memory than the card has."""
    with planning(capability) as launches:
        call()
    with patch.dict(SHARED_BYTES, {capability: _CARDS[capability][1] << 10}):
        return compile_for_gpus([launch for launch, _ in launches], [capability])


@contextmanager
def checking_integers():
    """Interprets the first and the last program of each launch, with no memory, and raises where 32 bits overflow.

    Loads give zeros, and a loop takes only its first and its last turn. Its counter counts as 32 bits.
    """
    with interpreting(check_memory=False):
        builder, interpret = interpreter.interpreter_builder, JITFunction.run
        compute, set_sizes, set_place = builder.binary_op, builder.set_grid_dim, builder.set_grid_idx

        def binary_op(left, right, operation):
            result = compute(left, right, operation)
            may_wrap = left.data.dtype == np.int32 and operation in (np.add, np.subtract, np.multiply)
            if may_wrap and (operation(left.data.astype(np.int64), right.data) != result.data).any():
                raise OverflowError(f"{operation.__name__} of {left.data.max()} and {right.data.max()} in 32 bits")
            return result

        def run(kernel, *args, grid, **kwargs):
            (programs,) = grid  # The other dimensions would end at 65,535.
            assert programs < 2**31
            changes = {
                "binary_op": binary_op,
                "create_masked_load": _zeros,
                "create_masked_store": lambda *_: None,
                "set_grid_dim": lambda *_: set_sizes(programs, 1, 1),
                "set_grid_idx": lambda at, *_: set_place(at * (programs - 1), 0, 0),
            }
            with patch.multiple(builder, **changes), patch(f"{kernel.fn.__module__}.range", _ends, create=True):
                interpret(kernel, *tree_map(_without_data, args), grid=(2,), **kwargs)

        with patch.object(JITFunction, "run", run):
            yield


def _ends(*bounds):
    turns = range(*bounds)
    return turns if len(turns) < 3 else (turns[0], turns[-1])


def _zeros(pointers, *_args, **_kwargs):
    kind = pointers.get_element_ty()
    return interpreter.TensorHandle(np.zeros(pointers.data.shape, interpreter._get_np_dtype(kind)), kind)


def _without_data(argument):
    if isinstance(argument, TensorDescriptor):
        return replace(argument, base=_without_data(argument.base))
    return torch.empty(1, dtype=argument.dtype) if isinstance(argument, torch.Tensor) else argument
