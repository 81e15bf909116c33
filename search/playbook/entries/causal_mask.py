"""A mask that is proved causal becomes a flag, so that attention skips the hidden half and never reads the mask."""

from typing import Any

from torch.fx import Node
from torch.fx.node import map_aggregate

from kernelgrove.core.tape.graph import Kernel, Tape, ancestors, notes, op, value
from kernelgrove.core.tape.printer import can_check_early
from kernelgrove.core.tape.sizes import is_constant, is_fixed
from kernelgrove.search.playbook.entries import Language
from kernelgrove.search.playbook.entries._sdpa import call_again, find_fused_attention
from kernelgrove.search.playbook.kernels.masks import is_causal

TITLE = "Replace the causal mask by a flag"
STAGE = 12


def rewrite(tape: Tape, language: Language) -> None:
    for node, (q, k, v), options in find_fused_attention(tape):
        mask, length = options.pop("attn_mask", None), value(q).shape[2]
        square = mask is not None and value(mask).shape[-2:] == (length, value(k).shape[2]) == (length, length)
        if not square or length == 1 or notes(mask).mutated or not is_causal(value(mask)) or not can_check_early(mask):
            continue
        for guard in [n for n in tape.graph.nodes if notes(n).effect == "guard" and mask in ancestors(n)]:
            if op(guard.args[0]) == "all":  # That no row is all masked, which follows.
                tape.graph.erase_node(guard)
        if not _is_causal_at_any_size(mask):
            tape.guard(node, tape.add(node, Kernel("masks", "is_causal"), mask, like=is_causal(value(mask))))
        call_again(tape, node, [q, k, v], options | {"is_causal": True})


def _is_causal_at_any_size(mask: Node) -> bool:
    """It is fixed, or is made from one length and meets no number that could be the width of a window."""
    numbers: list[Any] = []
    steps = [step for step in ancestors(mask, lambda n: op(n) != "size") if op(step) not in ("size", "unsqueeze", "")]
    map_aggregate([(step.args, step.kwargs) for step in steps], numbers.append)
    has_window = any(type(n) in (int, float) and 1 < abs(n) < 1e30 for n in numbers)
    given = {n for step in steps if op(step) not in ("expand", "reshape") for n in step.all_input_nodes}
    lengths = [notes(n) for n in given if op(n) in ("size", "numel")]
    is_one_length = len(lengths) < 2 or all(not n.uncertain and n.sizes == lengths[0].sizes for n in lengths)
    return is_fixed(mask) or (is_constant(mask) and is_one_length and not has_window)
