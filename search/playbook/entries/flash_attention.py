"""On a CPU, attention keeps a block of scores in registers and the first cache, and skips blocks that are hidden."""

from kernelgrove.core.tape.graph import Tape, notes, value
from kernelgrove.search.playbook.entries import Language, kernel
from kernelgrove.search.playbook.entries._sdpa import find_fused_attention

TITLE = "Use the register-blocked attention kernel"
STAGE = 16
_NAMES = {"attn_mask": "mask", "is_causal": "causal", "scale": "scale"}


def rewrite(tape: Tape, language: Language) -> None:
    for node, inputs, options in find_fused_attention(tape) if language == "cpp" else ():
        if len({value(item).shape[0] for item in inputs}) == 1:
            named = {_NAMES[name]: item for name, item in options.items() if name in _NAMES}
            call = tape.add(node, kernel(language, "attention"), *inputs, like=node, **named)
            notes(call).restrided, notes(call).hint = True, "attended"
            tape.replace(node, call)
