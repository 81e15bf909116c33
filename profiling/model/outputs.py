"""What one call leaves behind, as named tensors: the form in which two processes' results are compared."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from kernelgrove.core.recording import Call, clone, tensors
from kernelgrove.core.training.gradients import comparable
from kernelgrove.core.verify.forcing import forced
from kernelgrove.core.verify.leaves import leaves
from kernelgrove.core.workload import Workload, seed_everything

Named = dict[str, Tensor]
TIMED, SHUFFLED = "get_inputs()", "get_inputs(), shuffled"
_MOST_ELEMENTS = 1 << 25
_SHORTEST_SHUFFLE = 8


@dataclass(frozen=True)
class Case:
    name: str
    call: Call


def cases(workload: Workload) -> list[Case]:
    """The timed input comes first. Its shuffled twin has the same shapes, so it takes the same kernels and graph."""
    first, *samples = workload.calls
    return [
        Case(TIMED, first),
        *([Case(SHUFFLED, twin)] if (twin := shuffled(first)) else []),
        *(Case(f"get_samples()[{index}]", call) for index, call in enumerate(samples)),
        *(Case(f"unseen size {index + 1}", call) for index, call in enumerate(workload.unseen)),
    ]


def observe(workload: Workload, call: Call, own_loop: bool, seed: int = 0) -> Named:
    """The output, the arguments that changed, and the logits of each generated token. The model is left as it was."""
    call = clone(call)
    seed_everything(seed)
    with _buffers_kept(workload.model), forced(workload.model, own_loop) as steps:
        changes = watch_changes(lambda: held(call))
        result = comparable(workload(call))
        # What a caller's own loop made of forced scores says nothing about the model.
        found = changes() if own_loop else {**returned(result), **_floats(result, workload), **changes()}
        if steps:
            found["the sequence of logits"] = torch.cat([step.reshape(-1, step.shape[-1]) for step in steps])
        return dict(_thinned(name, tensor) for name, tensor in found.items())


def returned(result: Any) -> Named:
    return dict(tensors(result, "the output"))


def held(call: Call, module: nn.Module | None = None) -> Named:
    """What a call could change in place."""
    buffers = {f"the buffer {name}": buffer for name, buffer in module.named_buffers()} if module else {}
    return dict(tensors(call.args, "the argument ")) | dict(tensors(call.kwargs, "the argument ")) | buffers


def watch_changes(state: Callable[[], Named]) -> Callable[[], Named]:
    """Returns a function that gives the tensors which have appeared or changed since now."""
    before = {name: tensor.clone() for name, tensor in state().items()}
    return lambda: {name: now for name, now in state().items() if name not in before or not same(before[name], now)}


def same(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    return bool(((one == other) | ((one != one) & (other != other))).all())


def kept(tensor: Tensor) -> Tensor:
    """A copy that later calls cannot change, and that safetensors takes."""
    return tensor.detach().resolve_conj().to("cpu", copy=True, memory_format=torch.contiguous_format)


def save(groups: dict[str, Named], file: str) -> None:
    save_file({f"{group}\n{name}": tensor for group, named in groups.items() for name, tensor in named.items()}, file)


def group_of(saved: Named, group: str) -> Named:
    prefix = f"{group}\n"
    return {name.removeprefix(prefix): tensor for name, tensor in saved.items() if name.startswith(prefix)}


def _floats(result: Any, workload: Workload) -> Named:
    """A Python float, as from `.item()`, is only as precise as the model that made it."""
    dtype = next((weight.dtype for weight in workload.model.parameters() if weight.is_floating_point()), None)
    found = leaves(result, "the output")
    return {name: torch.tensor(leaf, dtype=dtype) for name, leaf in found if isinstance(leaf, float)}


def _thinned(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    if tensor.numel() <= _MOST_ELEMENTS:
        return name, kept(tensor)
    step = -(-tensor.numel() // _MOST_ELEMENTS) | 1  # Odd, so that it keeps in step with no tile.
    rows = tensor.flatten(0, max(tensor.ndim - 2, 0))
    return f"one row in {step} of {name} {list(tensor.shape)}", kept(rows[(len(rows) - 1) % step :: step])


def shuffled(call: Call, seed: int = 0) -> Call | None:
    """Masks, positions and shapes stay as they are: they have few values, ascend, or are short."""
    twin, draws, changed = clone(call), torch.Generator().manual_seed(seed), False
    for _, tensor in tensors(twin):
        if not tensor.ndim or tensor.shape[-1] < _SHORTEST_SHUFFLE or 0 in tensor.stride() or tensor.is_complex():
            continue
        if len(tensor.unique()) > 2 and (tensor[..., 1:] < tensor[..., :-1]).any():
            tensor.copy_(tensor[..., torch.randperm(tensor.shape[-1], generator=draws).to(tensor.device)])
            changed = True
    return twin if changed else None


@contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    buffers = [(module, dict(module.named_buffers(recurse=False))) for module in model.modules()]
    values = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for module, own in buffers:
            module._buffers.update(own)
        for buffer, value in values:
            if buffer.shape == value.shape and not same(buffer, value):
                buffer.copy_(value)
