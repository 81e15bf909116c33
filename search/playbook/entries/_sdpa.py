"""Calls of torch's fused attention on the tape, in one form."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch.fx import Node

from kernelgrove.core.tape.graph import Tape, argument, notes, value
from kernelgrove.search.playbook.entries import fits_kernel

_DEFAULTS = {"attn_mask": None, "dropout_p": 0, "is_causal": False, "scale": None, "enable_gqa": False}


def find_fused_attention(
    tape: Tape, ranks: tuple[int, ...] = (4,)
) -> Iterator[tuple[Node, list[Node], dict[str, Any]]]:
    """Each call with its query, key and value, and those of its options that are set."""
    for node in tape.find("scaled_dot_product_attention"):
        inputs = [argument(node, at, name) for at, name in enumerate(("query", "key", "value"))]
        given = {name: argument(node, at, name, _DEFAULTS[name]) for at, name in enumerate(_DEFAULTS, 3)}
        options = {name: item for name, item in given.items() if item != _DEFAULTS[name]}
        if (
            fits_kernel(node, *inputs)
            and all(value(item).ndim in ranks for item in inputs)
            and "dropout_p" not in options
        ):
            yield node, inputs, options


def call_again(tape: Tape, node: Node, inputs: list[Node], options: dict[str, Any]) -> None:
    call = tape.add(node, F.scaled_dot_product_attention, *inputs, like=node, **options)
    notes(call).restrided = True
    tape.replace(node, call)
