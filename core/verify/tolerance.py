"""Compares a tensor with a high-precision reference, allowing a few times the error that eager itself makes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from kernelgrove.core.recording import clone
from kernelgrove.core.types import Verdict

T = TypeVar("T")
_FLOORS = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}
_FEW_NUMBERS, MORE_DRAWS = 32, 16
_SHORTEST_ROW = 16
_ENOUGH_DRAWS = 64
_UNSTABLE_SHARE = 0.03
_ELEMENTS_AT_ONCE = (1 << 17, 1 << 24)
"""On a CPU, and on a GPU."""


@dataclass(frozen=True)
class Conditioning:
    """For each of `rows(exact)`, how the reference answers when its inputs move by a rounding step."""

    drift: Tensor
    """The norm of the smooth change."""
    jump: Tensor
    """The norm of the largest break, as when top-k picks another entry."""
    are_rows_alike: bool = False
    """Then one tie can be in every row, so there is no limit on how many may jump."""
    usual: Tensor | None = None
    """For a tensor of few numbers, the norm of eager's error on other inputs."""


def floor(dtype: torch.dtype) -> float:
    """The relative error that is allowed even where eager happens to make none."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    return _FLOORS.get(dtype.to_real(), torch.finfo(dtype).eps / 2)


def is_few(tensor: Tensor) -> bool:
    """In so few numbers, such as two logits, eager's error is often far below its usual one. So it is drawn again."""
    return tensor.is_floating_point() and 0 < tensor.numel() < _FEW_NUMBERS


def widen(value: T, dtype: torch.dtype = torch.float64) -> T:
    """A copy of a module, a call or a tensor with every floating-point tensor in `dtype`, and the same strides."""
    return clone(value, lambda flat: flat.to(dtype if flat.is_floating_point() else flat.dtype, copy=True))


def rows(tensor: Tensor) -> Tensor:
    """As a float64 matrix."""
    return _matrix(tensor).double()


def _matrix(tensor: Tensor) -> Tensor:
    """Short rows are joined, since a few elements may all cancel to nearly nothing."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.reshape(-1, 1)
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    lengths = (math.prod(tensor.shape[dimension:]) for dimension in reversed(range(tensor.ndim)))
    return tensor.reshape(-1, next((n for n in lengths if n >= _SHORTEST_ROW), max(tensor.numel(), 1)))


def _sizes(truth: Tensor, others: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each row's norm and largest magnitude: in the truth, and then in each other matrix's difference from it.

    It takes a few rows at a time, since whole copies of a model's logits in float64 would be slow, and may not fit.
    """
    step = max(_ELEMENTS_AT_ONCE[truth.is_cuda] // truth.shape[1], 1)
    norms, peaks = [], []
    for exact, *parts in zip(*(matrix.split(step) for matrix in (truth, *others)), strict=True):
        wide = torch.stack([part.double() for part in (exact, *parts)])
        wide[1:] -= wide[0]
        norms.append(wide.norm(dim=2))
        peaks.append(wide.abs_().amax(2))
    return torch.cat(norms, 1), torch.cat(peaks, 1)


def compare(
    name: str, actual: Tensor, exact: Tensor, eager: Tensor, *others: Tensor, conditioning: Conditioning | None = None
) -> Verdict:
    """Judges `actual`, which the reason calls `name`. `others`, such as stock compile's result, also set the allowance.

    The reason gives places and sizes of errors, and never a value.
    """
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        found, wanted = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (actual, eager))
        return Verdict(False, f"{name} is {found}, where the reference gives {wanted}")
    if not actual.numel():
        return Verdict(True, f"{name} is empty", 0, 0)
    if not floor(eager.dtype):
        return _compare_whole_numbers(name, actual, exact, (eager, *others), conditioning)
    ours, truth, *stock = (_matrix(tensor) for tensor in (actual, exact, eager, *others))
    norms, peaks = _sizes(truth, (ours, *stock))
    huge = torch.finfo(eager.dtype).max / 2  # Masks use the largest number as an infinity.
    if not peaks[0].max() + peaks[1:].max() < huge:
        ours, truth, *stock = (tensor.double() for tensor in (ours, truth, *stock))
        asked = (truth.abs() < huge) & torch.stack([tensor.abs() < huge for tensor in stock]).all(0)
        infinite = (truth.abs() >= huge) & (stock[0].abs() >= huge) & (truth.sign() == stock[0].sign())
        matches = (ours.sign() == truth.sign()) & (ours.abs() >= huge) & (ours.isinf() == stock[0].isinf())
        if (wrong := asked & ~ours.isfinite()).any():
            return _miscount(name, "is NaN, infinite or unwritten where the reference is finite", wrong, actual)
        if (wrong := infinite & ~matches & (ours != truth)).any():
            return _miscount(name, "lacks the reference's infinities", wrong, actual)
        ours, truth, *stock = (tensor.where(asked, 0) for tensor in (ours, truth, *stock))
        norms, peaks = _sizes(truth, (ours, *stock))
    return _compare_finite(name, norms, peaks, lambda row: ours[row].double() - truth[row], actual, conditioning)


def _compare_finite(
    name: str,
    norms: Tensor,
    magnitudes: Tensor,
    error_in: Callable[[Tensor], Tensor],
    like: Tensor,
    conditioning: Conditioning | None,
) -> Verdict:
    """`norms` and `magnitudes` are the `_sizes` of the truth, of our error, and of each stock result's."""
    least, info = floor(like.dtype), torch.finfo(like.dtype)
    underflow = info.tiny * (info.eps if like.dtype == torch.float16 else 1)
    size, ours, theirs, their_peaks = norms[0], norms[1], norms[2:].amax(0), magnitudes[2:].amax(0)
    count = like.numel() * (1 + like.is_complex())
    width = count // len(size)
    eager_error = _ratio(theirs.norm(), size.norm())
    if conditioning and conditioning.usual is not None:
        theirs, their_peaks = theirs.maximum(conditioning.usual), their_peaks.maximum(conditioning.usual)
    if conditioning:
        # Eager's error in a row is one draw. Its level, shared out by each row's sensitivity, is a steadier figure.
        gain = (theirs / conditioning.drift)[conditioning.drift > 0].nanmedian().nan_to_num(0).clamp(max=8)
        # Few elements say little of that level, and float32 code may have had no wider form to show it.
        is_known = count >= _ENOUGH_DRAWS and like.element_size() < 4
        drift = conditioning.drift * (gain if is_known else gain.clamp(min=1))
        eagers, theirs = theirs, theirs.maximum(drift)
    # A row that is nearly all zeros, as after a ReLU, carries the same noise as its neighbours.
    typical = theirs[theirs > 0].nanmedian().nan_to_num(0) if theirs.count_nonzero() > 2 else theirs.min()
    allowed = 4 * theirs.maximum(typical) + 2 * least * size + underflow * width**0.5
    kept = torch.ones_like(ours, dtype=torch.bool)
    if conditioning:
        reach = 4 * conditioning.jump + 32 * (drift - info.eps * size).clamp(min=0)
        if len(ours) >= _ENOUGH_DRAWS:  # Among many rows, a few have bad luck.
            reach += allowed + 4 * drift
        jumped = theirs > 4 * typical + 2 * least * size
        if (unforeseen := jumped & (eagers > reach)).any():  # A rounding inside moves more than our jitter did.
            reach = reach.maximum(2 * eagers[unforeseen].max())
        kept = ~_within_quota((ours > allowed / 2) & (ours <= reach), ours / allowed, jumped)
        if conditioning.are_rows_alike:
            kept &= (ours <= allowed / 2) | (ours > 4 * conditioning.jump)
        their_peaks = their_peaks.maximum(drift / width**0.5)
    peaks, largest = magnitudes[1] * kept, magnitudes[0].max()
    total, whole = (ours * kept).norm(), size.norm()
    allowed_total = 2 * theirs.norm() + least * whole + underflow * count**0.5
    allowed_peak = 4 * their_peaks.max() + 4 * least * largest + underflow
    relative, bad_rows = _ratio(total, whole), kept & (ours > allowed)
    if total > allowed_total:
        row, fault = peaks.argmax(), _excess("its norm", total, allowed_total, whole)
    elif peaks.max() > allowed_peak:
        row, fault = peaks.argmax(), _excess("its largest value", peaks.max(), allowed_peak, largest)
    elif bad_rows.any():
        row = (ours / allowed * kept).argmax()
        fault = _excess("a row's norm", ours[row], allowed[row], size[row])
    else:
        left_out = f", leaving out {int((~kept).sum())} unstable rows of {len(kept)}" if not kept.all() else ""
        reason = f"{name} has a relative error of {relative:.2g}, and eager {eager_error:.2g}{left_out}"
        return Verdict(True, reason, relative, eager_error)
    at = _place(int(row) * width + int(error_in(row).abs().argmax()), like)
    spread = f"{int(bad_rows.sum())} of {len(ours)} rows are wrong"
    return Verdict(False, f"{name} {fault}; the worst element is at {at}, and {spread}", relative, eager_error)


def _compare_whole_numbers(
    name: str, actual: Tensor, exact: Tensor, stock: tuple[Tensor, ...], conditioning: Conditioning | None
) -> Verdict:
    wrong = torch.stack([actual != tensor for tensor in (exact, *stock)]).all(0).flatten()
    if conditioning:
        foreseen, jumped = conditioning.jump + conditioning.drift > 0, (stock[0] != exact).flatten()
        unstable = wrong & (foreseen | (jumped & ~foreseen).any())
        wrong &= ~(unstable if conditioning.are_rows_alike else _within_quota(unstable, unstable.double(), jumped))
    if wrong.any():
        most = (actual.double() - stock[0].double()).flatten()[wrong].abs().max()
        verdict = _miscount(name, f"differs from the reference by up to {most:.3g}", wrong, actual)
        return replace(verdict, error=float(wrong.double().mean()))
    return Verdict(True, f"{name} matches", 0, 0)


def _within_quota(unstable: Tensor, badness: Tensor, eager_jumped: Tensor) -> Tensor:
    """The worst unstable rows: a few percent of all, and more where eager itself jumps in many."""
    quota = math.ceil(_UNSTABLE_SHARE * len(unstable)) + 2 * int(eager_jumped.sum()) + 1
    worst = (badness * unstable).topk(min(quota, len(unstable))).indices
    return unstable & torch.zeros_like(unstable).index_fill(0, worst, True)


def _excess(of: str, error: Tensor, allowed: Tensor, scale: Tensor) -> str:
    if not scale:
        return f"is off by {error:.3g} where the reference is zero"
    return f"is off by {error / scale:.3g} of {of}, where {allowed / scale:.3g} is allowed"


def _miscount(name: str, fault: str, wrong: Tensor, like: Tensor) -> Verdict:
    at = _place(int(wrong.flatten().byte().argmax()), like)
    return Verdict(False, f"{name} {fault}, in {int(wrong.sum())} of {wrong.numel()} elements, first at {at}")


def place(index: int, shape: Sequence[int]) -> list[int]:
    """The position of an element, from its number in the flattened tensor."""
    return [index // math.prod(shape[dimension + 1 :]) % size for dimension, size in enumerate(shape)]


def _place(index: int, like: Tensor) -> list[int]:
    return place(index // 2 if like.is_complex() else index, like.shape)


def _ratio(error: Tensor, scale: Tensor) -> float:
    return float(error / scale) if scale else float(error > 0)
