"""The activations that kernels know by name, and how to find one however it is written."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.fx import Node

from kernelgrove.core.tape.graph import alike, op, users
from kernelgrove.core.tape.regions import ARITHMETIC, Region, nearby, region_between

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
}
NONLINEAR = frozenset({"silu", "gelu", "relu", "sigmoid", "tanh", "erf", "exp"})
POINTWISE = ARITHMETIC | NONLINEAR


def activation_after(source: Node) -> tuple[str, Node, tuple[Node, ...]]:
    """The activation that is the only use of `source`: its name, its result and its steps. Else the identity."""
    outputs = nearby(source, lambda node: [user for user in users(node) if op(user) in POINTWISE])[1:]
    for output in sorted(outputs, reverse=True):
        region: Region | None = region_between(source, output, POINTWISE) if alike(source, output) else None
        if region and set(users(source)) <= set(region.steps) and (name := region.identify(ACTIVATIONS)):
            return name, output, region.steps
    return "identity", source, ()
