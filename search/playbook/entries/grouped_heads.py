"""Attention reads shared key and value heads where they lie, in place of a copy for every query head."""

from typing import Any

from torch.fx import Node

from kernelgrove.core.tape.graph import Tape, is_tensor, op, value
from kernelgrove.core.tape.regions import nearby, region_between
from kernelgrove.search.playbook.entries import Language
from kernelgrove.search.playbook.entries._sdpa import call_again, find_fused_attention

TITLE = "Share grouped heads without copying"
STAGE = 14
_COPIES = {"getitem", "unsqueeze", "expand", "reshape", "flatten", "repeat", "repeat_interleave", "contiguous"}


def rewrite(tape: Tape, language: Language) -> None:
    for node, (q, k, v), options in find_fused_attention(tape):
        if language == "triton" and "attn_mask" in options:
            continue  # On a GPU, torch has no fused kernel for grouped heads under a mask.
        if shared := shared_heads(k, v):
            call_again(tape, node, [q, *shared], options | {"enable_gqa": True})


def shared_heads(k: Any, v: Any) -> tuple[Node, Node] | None:
    """The keys and the values as they were before each head was repeated, if both were."""
    keys, values = _before_repeating(k), _before_repeating(v)
    return (keys, values) if keys and values and value(keys).shape[1] == value(values).shape[1] else None


def _before_repeating(repeated: Node) -> Node | None:
    heads = value(repeated).shape[1]
    for source in nearby(repeated, lambda node: node.all_input_nodes[:1] if op(node) in _COPIES else []):
        if is_tensor(source) and value(source).ndim == 4 and value(source).shape[1] < heads:
            region = region_between(source, repeated, _COPIES)
            repeats = region and region.identify({True: lambda x: x.repeat_interleave(heads // x.shape[1], 1)})
            return source if repeats else None
    return None
