"""Proofs about attention masks, for guards. Each is a tensor, so that a CUDA graph can record it."""

import torch


def is_causal(mask: torch.Tensor) -> torch.Tensor:
    """Whether a boolean or additive mask shows each query exactly itself and the keys before it."""
    past = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
    if mask.dtype == torch.bool:
        return (mask == past).all()
    return torch.where(past, mask == 0, mask <= torch.finfo(mask.dtype).min / 2).all()
