"""Makes uninitialised memory visible: fresh allocations hold NaN, between margins that show stray writes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelgrove.core.verify.leaves import flat_storage

_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided)
_MARGIN_BYTES = 4096
_POISON = 0xFF
"""NaN in every floating-point format, and -1 as an integer."""
_MOST_BYTES_HELD = 1 << 30


class Poisoned(TorchFunctionMode):
    allows_kernels = True

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[tuple[Tensor, list[int]]] = []
        self._held = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        made = function(*args, **(kwargs or {}))
        if function not in _ALLOCATORS or torch.compiler.is_compiling() or type(made) is not Tensor:
            return made
        if made.is_meta or made.requires_grad or not (size := made.untyped_storage().nbytes()):
            return made
        if self._held + size > _MOST_BYTES_HELD or made.dtype == torch.bool or "out" in (kwargs or {}):
            flat_storage(made).view(torch.uint8).fill_(1 if made.dtype == torch.bool else _POISON)
            return made
        block = torch.full((size + 2 * _MARGIN_BYTES,), _POISON, dtype=torch.uint8, device=made.device)
        self._blocks.append((block, list(made.shape)))
        self._held += size
        return made.set_(block.untyped_storage()[_MARGIN_BYTES:-_MARGIN_BYTES], 0, made.shape, made.stride())

    def stray_write(self) -> str:
        """Describes the first write outside an allocation, if there was one."""
        for block, shape in self._blocks:
            for side, margin in (("before the start", block[:_MARGIN_BYTES]), ("past the end", block[-_MARGIN_BYTES:])):
                if count := int((margin != _POISON).sum()):
                    return f"{count} bytes were written {side} of a new tensor of shape {shape}"
        return ""
