"""The sizes of a pooling's result, for its Triton and its C++ form."""

from torch import Tensor

from ._conv import Geometry, pixelwise
from ._launch import check_operands


def measure_windows(x: Tensor, window: int, stride: int, padding: int, ceil_mode: bool) -> Geometry:
    check_operands(x)
    g, sides = pixelwise(x), []
    for side in (g.height, g.width) if stride > 0 <= 2 * padding <= window > 0 else ():
        count = (side + 2 * padding - window + (stride - 1) * ceil_mode) // stride + 1
        sides.append(count - ((count - 1) * stride >= side + padding))  # No window starts in the padding.
    if min(sides, default=0) < 1:
        raise ValueError(f"Windows of {window}, {stride} apart and padded by {padding}, do not fit {tuple(x.shape)}.")
    return Geometry(*g[:5], sides[0], sides[1], window, window, stride, padding, padding, *g[12:])


def measure_shares(x: Tensor, height: int, width: int) -> Geometry:
    check_operands(x)
    g = pixelwise(x)
    if min(height, width, g.height, g.width) < 1:
        raise ValueError(f"Cannot average {tuple(x.shape)} down to {height} by {width}.")
    return g._replace(out_height=height, out_width=width)
