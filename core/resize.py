"""Inputs at sizes that the workload never named, along the dimensions that it leaves free."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch.utils._pytree import tree_flatten_with_path, tree_unflatten

from kernelgrove.core.errors import BadInput
from kernelgrove.core.recording import Call

Place = tuple[int, int]
"""A tensor's position among a call's leaves, and one of its dimensions."""


def resized_calls(calls: Sequence[Call], named: Sequence[str] = ()) -> Iterator[Call]:
    """Odd sizes and 1. A dimension is free if the calls differ in it, or if it is named as `ARGUMENT:DIMENSION`."""
    leaves, structure = tree_flatten_with_path((calls[0].args, calls[0].kwargs))
    groups = _free_dimensions(calls, named)
    for sizes in _new_sizes(groups):
        values = [leaf for _, leaf in leaves]
        for places, size in zip(groups.values(), sizes, strict=True):
            for at, dim in places:
                values[at] = _resized(values[at], dim, size)
        yield Call(*tree_unflatten(values, structure))


def _free_dimensions(calls: Sequence[Call], named: Sequence[str]) -> dict[tuple[int, ...], list[Place]]:
    """Dimensions that move together, by the sizes that they were seen with."""
    flat = [dict(tree_flatten_with_path((call.args, call.kwargs))[0]) for call in calls]
    wanted, groups = set(named), dict[tuple[int, ...], list[Place]]()
    choices = []
    for at, (path, leaf) in enumerate(flat[0].items()):
        rank = leaf.ndim if isinstance(leaf, torch.Tensor) else 0
        twins = [t for other in flat if isinstance(t := other.get(path), torch.Tensor) and t.ndim == rank]
        for dim in range(rank):
            choices.append(name := f"{path[1].idx if path[0].idx == 0 else path[1].key}:{dim}")  # type: ignore[attr-defined]
            sizes = tuple(twin.shape[dim] for twin in twins)
            if name in wanted or len(set(sizes)) > 1:
                groups.setdefault(sizes, []).append((at, dim))
    if unknown := sorted(wanted - set(choices)):
        raise BadInput(f"--free {unknown[0]} names no dimension of the inputs. Choose from {', '.join(choices)}.")
    return groups


def _new_sizes(groups: dict[tuple[int, ...], list[Place]]) -> Iterator[tuple[int, ...]]:
    if not groups:
        return
    taken = {size for sizes in groups for size in sizes}

    def odd(start: int) -> int:
        taken.add(size := next(n for n in itertools.count(max(3, start | 1), 2) if n not in taken))
        return size

    # Never much past the longest sample: an index beyond a table of positions would poison a CUDA context.
    small = tuple(odd(min(max(sizes) // 8, 9)) for sizes in groups)
    yield small
    yield tuple(odd(max(sizes) * 3 // 4 - 2) for sizes in groups)
    yield tuple(max(sizes) // 2 if max(sizes) > 4 else 2 for sizes in groups)  # For models that refuse odd sizes.
    for at in range(len(groups)):
        yield (*small[:at], 1, *small[at + 1 :])


def _resized(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """Cut short or repeated, so that indices and masks stay valid."""
    result = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
    if tensor.ndim == 4 and not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last):
        return result.contiguous(memory_format=torch.channels_last)
    return result
