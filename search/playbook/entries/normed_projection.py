"""For one token on a GPU, a product applies the RMSNorm before it, since a launch costs more than the norm itself."""

from torch.fx import Node

from kernelgrove.core.tape.graph import Tape, is_weight, nodes_in, notes, only_user, op, users, value
from kernelgrove.search.playbook.entries import Language
from kernelgrove.search.playbook.entries._linears import fewest_rows

TITLE = "Normalise a token inside its product"
STAGE = 57


def rewrite(tape: Tape, language: Language) -> None:
    for product in tape.find("kernels.linear") if language == "triton" else ():
        normed = product.all_input_nodes[0]
        is_only_input = normed not in (*product.args[1:], *product.kwargs.values())
        if only_user(normed) is not product or not is_only_input or fewest_rows(normed) != 1:
            continue
        norm = normed.all_input_nodes[0] if op(normed) == "getitem" and normed.args[1] == 0 else normed
        if op(norm) not in ("kernels.rms_norm", "kernels.add_rms_norm") or not is_weight(norm.args[-1]):
            continue
        if source := norm.all_input_nodes[0] if op(norm) == "kernels.rms_norm" else _sum_in_its_product(tape, norm):
            tape.replace(normed, source)  # The only other steps that read it take its sizes.
            product.kwargs = {**product.kwargs, "norm": norm.args[-1], **norm.kwargs}


def _sum_in_its_product(tape: Tape, norm: Node) -> Node | None:
    """Has the product that makes one term of the norm's sum add the other."""
    first, second = nodes_in(norm.args[:2])
    for term, other in ((first, second), (second, first)):
        is_free = op(term) == "kernels.linear" and only_user(term) is norm and "residual" not in term.kwargs
        if is_free and value(term).shape == value(other).shape and not any(notes(n).mutated for n in users(norm)):
            total = tape.add(norm, term.target, *term.args, like=term, **term.kwargs, residual=other)
            notes(total).name = "residual"
            for kept in [item for item in users(norm) if item.args[1] == 1]:
                tape.replace(kept, total)
            return total
    return None
