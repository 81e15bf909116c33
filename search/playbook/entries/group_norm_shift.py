"""On a GPU, GroupNorm adds the bias and the embedding of the convolution before it, so cuDNN needs no second pass."""

import operator

from kernelgrove.core.tape.graph import Tape, argument, only_user, op, value
from kernelgrove.search.playbook.entries import Language
from kernelgrove.search.playbook.entries._epilogues import is_per_channel

TITLE = "Move the convolution's bias into GroupNorm"
STAGE = 31
_BEFORE_THE_SUMS = {"stride", "padding", "dilation", "groups", "gate", "upsample"}


def rewrite(tape: Tape, language: Language) -> None:
    for norm in tape.find("kernels.group_norm") if language == "triton" else ():
        conv = argument(norm, 0, "x")
        if op(conv) != "kernels.conv" or not only_user(conv):
            continue
        kept = {name: item for name, item in conv.kwargs.items() if name in _BEFORE_THE_SUMS}
        terms = {name: item for name, item in conv.kwargs.items() if name not in kept}
        embedding = terms.get("residual")
        if not terms or terms.keys() - {"bias", "residual"} or (embedding and not is_per_channel(embedding, conv)):
            continue
        parts = [terms["bias"]] if "bias" in terms else []
        if embedding:
            parts.append(tape.add(norm, "reshape", embedding, -1, value(conv).shape[1]))
        conv.kwargs = kept
        norm.update_kwarg("shift", tape.add(norm, operator.add, *parts) if len(parts) == 2 else parts[0])
        tape.rewrites += 1
