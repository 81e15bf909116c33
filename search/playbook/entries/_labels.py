"""Follows the rows of a tensor through steps that only move them, or that treat each row alone and alike."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from kernelgrove.core.tape.graph import argument, is_tensor, notes, op, run, value
from kernelgrove.core.tape.size_rules import clips

MOVES = frozenset(
    {"reshape", "permute", "transpose", "contiguous", "roll", "flatten", "unflatten", "unsqueeze", "squeeze", "getitem"}
)
_PARTS = frozenset({"unbind", "chunk", "split"})


def numbered(like: Tensor) -> Tensor:
    """Each value holds the number of its row."""
    rows = torch.arange(math.prod(like.shape[:-1]), dtype=torch.int32, device=like.device)
    return rows.view(*like.shape[:-1], 1).expand(like.shape)


def places(node: Node) -> Tensor:
    """Each value holds its own number."""
    real = value(node)
    return torch.arange(real.numel(), dtype=torch.int32, device=real.device).view(real.shape)


def replayed(steps: Sequence[Node]) -> Tensor:
    """Where the `places` of the first step end up, if each later step only moves the one before."""
    held = {steps[0]: places(steps[0])}
    for step in steps[1:]:
        held[step] = run(step, lambda node: held.get(node, value(node)))
    return held[steps[-1]]


def row_labels(labels: Tensor | None) -> Tensor | None:
    """Without the last dimension, if each row has a single label."""
    return labels[..., 0] if labels is not None and bool((labels == labels[..., :1]).all()) else None


def source_of(step: Node) -> Node | None:
    """The tensor whose rows the step moves or maps."""
    tensors = [node for node in step.all_input_nodes if type(value(node)) is not int]
    if notes(step).mutated or clips(step) or not tensors or tensors[0] is not argument(step, 0, "input"):
        return None
    is_move = op(step) in MOVES | _PARTS and len(tensors) == 1
    return tensors[0] if is_move or op(step) in ("linear", "normalize") or _is_scaling(step, tensors) else None


def back_to_linear(node: Node) -> list[Node]:
    """The node and its sources in turn, as far as a linear layer."""
    steps = [node]
    while op(steps[-1]) != "linear" and (source := source_of(steps[-1])):
        steps.append(source)
    return steps


def follow(start: Node, labels: Tensor, end: Node) -> Tensor | None:
    """What `end` holds where `start` holds these labels. None if some step on the way mixes rows."""
    if end is start:
        return labels
    if not (source := source_of(end)) or (before := follow(start, labels, source)) is None:
        return None
    if op(end) in MOVES | _PARTS:
        return run(end, lambda node: before if node is source else value(node))
    is_across = op(end) == "normalize" and argument(end, 2, "dim", 1) not in (-1, before.ndim - 1)
    rows = None if is_across else row_labels(before)
    return None if rows is None else rows[..., None].expand(value(end).shape)


def _is_scaling(step: Node, tensors: list[Node]) -> bool:
    return op(step) in ("mul", "div") and len(tensors) == 1 and is_tensor(tensors[0])
