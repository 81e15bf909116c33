"""Cross entropy reads the logits once, and writes neither their log-softmax nor a float32 copy of them."""

import torch
from torch.fx import Node

from kernelgrove.core.tape.graph import Tape, argument, notes, op, value
from kernelgrove.search.playbook.entries import Language, fits_kernel, kernel
from kernelgrove.search.playbook.entries._pieces import before_widening

TITLE = "Fuse cross entropy"
STAGE = 6


def rewrite(tape: Tape, language: Language) -> None:
    for loss in tape.find("cross_entropy", "nll_loss"):
        logits, targets = argument(loss, 0, "input"), argument(loss, 1, "target")
        extras = (argument(loss, *place) for place in ((2, "weight"), (3, "size_average"), (5, "reduce")))
        if any(extra is not None for extra in extras) or argument(loss, 7, "label_smoothing"):
            continue
        if op(loss) == "nll_loss":
            if op(logits) != "log_softmax" or argument(logits, 1, "dim") not in (1, -1) or notes(logits).mutated:
                continue
            logits = argument(logits, 0, "input")
        is_plain = value(logits).ndim == 2 and value(targets).dtype == torch.int64 and value(targets).ndim == 1
        if is_plain and fits_kernel(logits, loss):
            logits = _narrow(tape, loss, logits)
            settings = (argument(loss, 4, "ignore_index", -100), argument(loss, 6, "reduction", "mean"))
            wide = value(loss).dtype != value(logits).dtype
            if not wide or value(loss).dtype == torch.float32:
                call = tape.add(loss, kernel(language, "cross_entropy"), logits, targets, *settings, wide, like=loss)
                tape.replace(loss, call)


def _narrow(tape: Tape, before: Node, logits: Node) -> Node:
    """The logits without their cast to float32, which may come before a `reshape`."""
    if op(logits) == "reshape" and (narrow := before_widening(logits.all_input_nodes[0])) is not logits.args[0]:
        return tape.add(before, logits.target, narrow, *logits.args[1:], **logits.kwargs)
    return before_widening(logits)
