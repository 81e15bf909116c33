"""An RMSNorm and the gate after it take one pass, with no tensor between them."""

from kernelgrove.core.tape.graph import Tape, argument, only_user, op, value
from kernelgrove.search.playbook.entries import Language, kernel

TITLE = "Fuse the gated RMSNorm"
STAGE = 41
_WIDEST = 8192


def rewrite(tape: Tape, language: Language) -> None:
    for product in tape.find("kernels.gated"):
        gate, norm, activation = (argument(product, *place) for place in enumerate(("gate", "up", "activation")))
        if op(norm) == "kernels.rms_norm" and only_user(norm) and value(norm).shape[-1] <= _WIDEST:
            (x, weight), fused = norm.args, kernel(language, "gated_rms_norm")
            tape.replace(product, tape.add(product, fused, x, gate, weight, activation, like=product, **norm.kwargs))
