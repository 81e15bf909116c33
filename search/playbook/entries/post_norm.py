"""A branch's norm, the residual sum after it and an RMSNorm of that sum take one pass over each row."""

from torch.fx import Node

from kernelgrove.core.tape.graph import Kernel, Tape, alike, is_weight, notes, only_user, op, users, value
from kernelgrove.search.playbook.entries import Language, fits_kernel

TITLE = "Add the residual inside the norm before it"
STAGE = 32
_WIDEST_ROW = 16384
_POST_NORM = Kernel("post_norm", "post_norm")


def rewrite(tape: Tape, language: Language) -> None:
    for norm in tape.find("kernels.rms_norm", "kernels.layer_norm") if language == "triton" else ():
        (x, weight, *bias), total = norm.args, only_user(norm)
        is_plain_sum = total is not None and op(total) == "add" and not total.kwargs and fits_kernel(total)
        if total is None or not (is_plain_sum or (not bias and _is_alike_norm(total, norm))):
            continue
        others = [term for term in total.args[:2] if term is not norm]
        fits = len(others) == 1 and alike(others[0], norm) and fits_kernel(x, others[0])
        if not fits or not all(map(is_weight, (weight, *bias))) or value(norm).shape[-1] > _WIDEST_ROW:
            continue
        arguments = x, others[0], weight, None if is_plain_sum else total.args[2]
        options = norm.kwargs | ({"bias": bias[0]} if bias else {})
        call = tape.add(total, _POST_NORM, *arguments, like=(value(norm), value(norm)), **options)
        for old, index in [(total, 0)] if is_plain_sum else [(item, item.args[1] == 0) for item in users(total)]:
            tape.replace(old, new := tape.item(total, call, int(index), old))
            notes(new).restrided = not all(value(node).is_contiguous() for node in (x, old))


def _is_alike_norm(total: Node, norm: Node) -> bool:
    return op(total) == "kernels.add_rms_norm" and total.kwargs == norm.kwargs and is_weight(total.args[2])
