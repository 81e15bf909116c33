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
    "relu6": F.relu6,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "mish": F.mish,
    "leaky_relu": F.leaky_relu,
    "leaky_relu_tenth": lambda x: F.leaky_relu(x, 0.1),
    "leaky_relu_fifth": lambda x: F.leaky_relu(x, 0.2),
}
NONLINEAR = frozenset({"silu", "gelu", "relu", "sigmoid", "tanh", "erf", "exp"})
POINTWISE = ARITHMETIC | NONLINEAR
_AFTER_LAYERS = POINTWISE | {"relu6", "hardtanh", "clamp", "hardsigmoid", "hardswish", "mish", "softplus", "leaky_relu"}


def activation_after(source: Node) -> tuple[str, Node, tuple[Node, ...]]:
    """The activation that is the only use of `source`: its name, its result and its steps. Else the identity."""
    outputs = nearby(source, lambda node: [user for user in users(node) if op(user) in _AFTER_LAYERS])[1:]
    for output in sorted(outputs, reverse=True):
        region: Region | None = region_between(source, output, _AFTER_LAYERS) if alike(source, output) else None
        if region and set(users(source)) <= set(region.steps) and (name := _identify(region)):
            return name, output, region.steps
    return "identity", source, ()


def _identify(region: Region) -> str | None:
    """Value by value over a wide range, since random probes may never reach a clamp."""
    sizes = torch.cat([torch.linspace(0, 10, 101), torch.logspace(-4, 38, 85)]).double()
    probe = torch.cat([-sizes, sizes])
    found = region(probe)
    for name, function in ACTIVATIONS.items():
        if ((function(probe) - found).abs() <= 1e-6 * found.abs() + 1e-7 * probe.abs().clamp(max=10)).all():
            return name
    return None
