"""Finds the rows in which a right result may still differ: near a tie in top-k, or in a saturated softmax."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from kernelgrove.core.verify.tolerance import MORE_DRAWS, Conditioning, floor, is_few, rows

Jitter = Callable[[Tensor], None]
"""Moves a tensor's values a little, in place."""
Run = Callable[[Jitter], Mapping[str, Tensor]]

# In floors. Scores deep in a layer carry several roundings, so a tie that far away can still be crossed.
_AMPLITUDES = (2, 4, 4, 8, 8, 16)
_BREAK = 0.25
_MOST_MEDIANS = 6


def measure(run: Run, dtype: torch.dtype) -> dict[str, Conditioning]:
    """`run` jitters a fresh copy of its inputs, and returns the high-precision reference's tensors for them.

    `dtype` is the precision that the real computation has.
    """
    centre = {name: rows(tensor) for name, tensor in run(lambda _: None).items()}
    drifts: dict[str, list[Tensor]] = {name: [] for name in centre}
    jumps = {name: tensor.new_zeros(len(tensor)) for name, tensor in centre.items()}
    for seed, floors in enumerate(_AMPLITUDES):
        amplitude = floors * floor(dtype)
        ahead, behind = run(_jitter(seed, amplitude)), run(_jitter(seed, -amplitude))
        for name, middle in centre.items():
            if any(name not in side or rows(side[name]).shape != middle.shape for side in (ahead, behind)):
                continue
            forth, back = rows(ahead[name]) - middle, rows(behind[name]) - middle
            # Opposite moves cancel where the function is smooth. What is left is a break.
            slope, bend = ((forth + sign * back).nan_to_num(0, 0, 0).norm(dim=1) for sign in (-1, 1))
            drifts[name].append(slope / 2 * (torch.finfo(dtype).eps / 4 / amplitude))
            jumps[name] = jumps[name].maximum(bend * (bend > _BREAK * slope))
    return {name: Conditioning(torch.stack(d).median(0).values, jumps[name]) for name, d in drifts.items() if d}


def usual_errors(eager: Run, exact: Run, results: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """For each of the `results` that has few numbers, eager's largest error in each row over several jittered runs."""
    few = {name: tensor.shape for name, tensor in results.items() if is_few(tensor)}
    errors: dict[str, list[Tensor]] = defaultdict(list)
    for seed in range(MORE_DRAWS if few else 0):
        narrow, wide = (run(_jitter(seed, max(_AMPLITUDES) * floor(dtype), dtype)) for run in (eager, exact))
        for name, shape in few.items():
            if all(name in side and side[name].shape == shape for side in (narrow, wide)):
                errors[name].append((rows(narrow[name]) - rows(wide[name])).nan_to_num(0, 0, 0).norm(dim=1))
    drawn = {name: torch.stack(each) for name, each in errors.items()}
    # A draw that crossed a tie is no error of rounding.
    return {name: each.amax(0).minimum(_MOST_MEDIANS * each.median(0).values) for name, each in drawn.items()}


def _jitter(seed: int, amplitude: float, dtype: torch.dtype = torch.float64) -> Jitter:
    """The moved values are rounded to `dtype`, so that a tensor of that precision gets the same ones."""
    random = torch.Generator().manual_seed(seed)

    def move(tensor: Tensor) -> None:
        factors = 1 + amplitude * torch.randn(tensor.shape, generator=random).to(tensor.device, torch.float64)
        tensor.copy_((tensor.double() * factors).to(dtype))

    return move
