"""An RMSNorm and the gate after it take one pass, with no tensor between them."""

from torch.fx import Node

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
            if is_flattened := _is_flattened(gate):  # A gate that is cut from a merged projection would be copied.
                gate = gate.all_input_nodes[0]
                x = tape.add(product, "reshape_as", x, gate)
            call = tape.add(product, fused, x, gate, weight, activation, like=gate, **norm.kwargs)
            tape.replace(product, tape.add(product, "reshape_as", call, norm.args[0]) if is_flattened else call)


def _is_flattened(gate: Node) -> bool:
    return op(gate) == "reshape" and value(gate.args[0]).shape[-1:] == value(gate).shape[-1:] == gate.args[-1:]
