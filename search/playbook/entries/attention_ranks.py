"""On a GPU, SDPA over three or five dimensions gets four. For others torch stores the scores, in float32."""

from kernelgrove.core.tape.graph import Tape, notes, size, value
from kernelgrove.search.playbook.entries import Language
from kernelgrove.search.playbook.entries._sdpa import find_fused_attention

TITLE = "Give attention four dimensions"
STAGE = 11


def rewrite(tape: Tape, language: Language) -> None:
    for node, inputs, options in find_fused_attention(tape, ranks=(3, 5)) if language == "triton" else ():
        leading = {tuple(shape[:-2] for shape in notes(item).sizes) for item in (node, *inputs)}
        if len(leading) > 1 or "attn_mask" in options:
            continue
        is_flat = value(node).ndim == 3
        method, *dims = ("unsqueeze", 0) if is_flat else ("flatten", 0, 1)
        heads = [tape.add(node, method, item, *dims) for item in inputs]
        call = tape.add(node, node.target, *heads, like=getattr(value(node), method)(*dims), **options)
        for new, old in zip((*heads, call), (*inputs, node), strict=True):
            notes(new).sizes = [(1, *s) if is_flat else (s[0] * s[1], *s[2:]) for s in notes(old).sizes]
        notes(call).restrided = True
        if is_flat:
            result = tape.item(node, call, 0, node)
        else:
            result = tape.add(node, "unflatten", call, 0, (-1, tape.add(node, size, inputs[0], 1)), like=node)
        tape.replace(node, result)
