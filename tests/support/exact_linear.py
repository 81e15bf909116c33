"""A linear layer in float64, and weights to give it."""

import torch
import torch.nn.functional as F
from kernel_backends import ACTIVATIONS


def exact(x, weight, bias=None, activation="identity", residual=None, factor=None):
    y = ACTIVATIONS[activation](F.linear(x.double(), weight.double(), None if bias is None else bias.double()))
    return y * (1 if factor is None else factor) + (0 if residual is None else residual)


def weights(outputs, depth, transposed, dtype=torch.float32):
    """A view into a larger parameter, whose other values are NaN."""
    shape = (depth, outputs) if transposed else (outputs, depth)
    whole = torch.full((shape[0] + 2, shape[1] + 3), torch.nan, dtype=dtype)
    view = whole[1:-1, 1:-2].copy_(torch.randn(shape) / max(depth, 1) ** 0.5)
    return view.T if transposed else view
