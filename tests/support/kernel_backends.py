"""Calls one operator's launcher in C++, in Triton's interpreter or on a GPU, and compares results with float64."""

import importlib
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelgrove.profiling.simulator import interpreting

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu6": F.relu6,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "mish": F.mish,
    "leaky_relu": F.leaky_relu,
    "leaky_relu_tenth": lambda x: F.leaky_relu(x, 0.1),
    "leaky_relu_fifth": lambda x: F.leaky_relu(x, 0.2),
}
TOLERANCES = {torch.float32: 4e-6, torch.bfloat16: 4e-3, torch.float16: 5e-4}


def find(name, suffix=""):
    """The launcher `module.function`."""
    module, function = name.split(".")
    return getattr(importlib.import_module(f"kernelgrove.search.playbook.kernels.{module}{suffix}"), function)


def moved(tensor, device):
    """Unlike `to`, this keeps the strides of a view."""
    storage = tensor.untyped_storage().to(device=device) if device != "cpu" else tensor.untyped_storage().cpu()
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def call_checked(function, args, knobs):
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    before = [tensor.clone() for tensor in tensors]
    # This fills fresh tensors with NaN, which shows values never written. The public switch imports Inductor.
    torch._C._set_deterministic_algorithms(True)
    try:
        result = function(*args, **knobs)
    finally:
        torch._C._set_deterministic_algorithms(False)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)
    return result


@dataclass(frozen=True)
class Backend:
    """Takes and returns tensors on the CPU. Each call also checks that no input changed."""

    name: str

    def __call__(self, name, *args, **knobs):
        if self.name == "cpp":
            return call_checked(find(name, "_cpu"), args, knobs)
        if self.name == "interpreter":
            with interpreting():
                return call_checked(find(name), args, knobs)
        result = call_checked(find(name), tree_map_only(torch.Tensor, lambda t: moved(t, "cuda"), args), knobs)
        return tree_map_only(torch.Tensor, lambda t: moved(t, "cpu"), result)


def assert_near(result, exact, dtype=torch.float32, slack=1):
    """Within a rounding of `dtype` of the float64 result, or of a typical value where terms cancel."""
    assert result.dtype == dtype
    finite = exact[exact.isfinite()]
    typical = finite.abs().mean().item() if finite.numel() else 0
    tolerance = TOLERANCES[dtype] * slack
    torch.testing.assert_close(result.double(), exact, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def same_order(result, eager):
    """Strides of dimensions of size 1 mean nothing."""
    return all(n == 1 or a == b for n, a, b in zip(eager.shape, result.stride(), eager.stride(), strict=True))


LAYOUTS = {
    "dense": lambda width, dtype: torch.randn(2, 5, width).to(dtype),
    "one row": lambda width, dtype: torch.randn(width).to(dtype),
    "cut from a merged projection": lambda width, dtype: torch.randn(2, 3, 3 * width).to(dtype)[..., width : 2 * width],
    "heads transposed": lambda width, dtype: torch.randn(2, 3, 5, width).to(dtype)[:, :, 1:3].transpose(1, 2),
    "last dimension strided": lambda width, dtype: torch.randn(2, width, 3).to(dtype).transpose(1, 2),
    "expanded": lambda width, dtype: torch.randn(1, 3, width).to(dtype).expand(2, 3, width),
    "rank five": lambda width, dtype: torch.randn(3, 3, 3, 3, width).to(dtype)[:2, :2, :2, :2],
    "empty batch": lambda width, dtype: torch.randn(0, 3, width).to(dtype),
}


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
