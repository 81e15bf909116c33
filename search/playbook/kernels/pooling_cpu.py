"""Pooling in C++. Results are channels last, and it is fastest if inputs are too."""

from torch import Tensor

from ._conv import Geometry, new_result, readable
from ._cpp import build
from ._launch import SHAPES_ONLY, launcher
from ._pooling import measure_shares, measure_windows

_kernel = build(__file__)


def _pool(x: Tensor, g: Geometry, averages: bool) -> Tensor:
    out = new_result(x, g)
    if not SHAPES_ONLY.get() and out.numel():
        x = readable(x)
        _kernel(out, x, *x.stride(), *g, averages)
    return out


@launcher
def max_pool(x: Tensor, window: int, stride: int, padding: int = 0, ceil_mode: bool = False) -> Tensor:
    """F.max_pool2d with a square window. Unlike torch, it works out no indices."""
    return _pool(x, measure_windows(x, window, stride, padding, ceil_mode), averages=False)


@launcher
def adaptive_avg_pool(x: Tensor, height: int, width: int) -> Tensor:
    """F.adaptive_avg_pool2d, summed in float32."""
    return _pool(x, measure_shares(x, height, width), averages=True)
