"""On a CPU, a recording of the operators stands in for a CUDA graph."""

from threading import get_ident
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction


class RecordedOperators(TorchDispatchMode):
    """Like a CUDA graph: no Python runs again, the same memory is read and written, and no value can be read."""

    allows_kernels = True

    DEVICE = "cpu"

    def __init__(self, device):
        super().__init__()
        self._steps = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            pinned = [value.detach() if isinstance(value, torch.Tensor) else value for value in args]
            self._steps.append((operator, pinned, kwargs or {}, result))
        return result

    def record(self, warm_up, step):
        with torch.random.fork_rng([]):
            warm_up()
        run = JITFunction.run

        def launch(*args, **kwargs):
            self._steps.append((run, args, kwargs, None))
            with _disable_current_modes():
                run(*args, **kwargs)

        owner = get_ident()
        capturing = mock.patch("torch.cuda.is_current_stream_capturing", side_effect=lambda: get_ident() == owner)
        with capturing, mock.patch.object(JITFunction, "run", launch), self:
            return step()

    def take_turn(self):
        pass

    def replay(self):
        for operator, args, kwargs, result in self._steps:
            for own, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(own, torch.Tensor):
                    own.copy_(new)
