"""Finds the rows in which a right result may still differ: near a tie in top-k, or in a saturated softmax."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from kernelgrove.core.verify.tolerance import Conditioning, floor, rows

Jitter = Callable[[Tensor], None]
"""Moves a high-precision tensor's values a little, in place."""

# In floors. Scores deep in a layer carry several roundings, so a tie that far away can still be crossed.
_AMPLITUDES = (2, 4, 4, 8, 8, 16)
_BREAK = 0.25


def measure(run: Callable[[Jitter], Mapping[str, Tensor]], dtype: torch.dtype) -> dict[str, Conditioning]:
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


def _jitter(seed: int, amplitude: float) -> Jitter:
    random = torch.Generator().manual_seed(seed)

    def move(tensor: Tensor) -> None:
        tensor.mul_(1 + amplitude * torch.randn(tensor.shape, generator=random).to(tensor))

    return move
