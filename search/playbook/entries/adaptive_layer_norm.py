"""LayerNorm, its computed scale and shift, and the gated residual before it read and write each row once."""

from torch.fx import Node

from kernelgrove.core.tape.graph import Tape, alike, argument, notes, only_user, op, value
from kernelgrove.search.playbook.entries import Language, fits_kernel, kernel
from kernelgrove.search.playbook.entries._epilogues import other_operand
from kernelgrove.search.playbook.entries.scale_add import scaled_by_channel

TITLE = "Fuse adaptive LayerNorm"
STAGE = 28
_WIDEST = 16384


def rewrite(tape: Tape, language: Language) -> None:
    for norm in tape.find("layer_norm"):
        x, product = argument(norm, 0, "input"), only_user(norm)
        output = only_user(product) if product else None
        if not (product and output and _is_bare(norm) and fits_kernel(x, norm)):
            continue
        factor, shift = other_operand(product, "mul", norm), other_operand(output, "add", product)
        if not (factor and shift):
            continue
        scale, offset = _offset(factor)
        args, steps = (scale, shift, offset, argument(norm, 4, "eps", 1e-5)), (norm, product, factor)
        terms = _gated_sum(x)
        if terms and all(user is norm or user > output for user in x.users):  # Else the sum is needed too early.
            _replace_with_sum(tape, language, x, output, (*terms, *args), steps)
        else:
            call = tape.add(output, kernel(language, "modulation", "adaptive_layer_norm"), x, *args, like=output)
            notes(call).restrided = True
            tape.replace(output, call, steps)


def _is_bare(norm: Node) -> bool:
    shape = argument(norm, 1, "normalized_shape")
    is_last = isinstance(shape, tuple | list) and len(shape) == 1 and value(norm).shape[-1] <= _WIDEST
    return is_last and argument(norm, 2, "weight") is None and argument(norm, 3, "bias") is None


def _offset(factor: Node) -> tuple[Node, float]:
    """`1 + scale` as its two terms."""
    numbers = [term for term in factor.args if type(term) in (int, float)]
    if op(factor) == "add" and not factor.kwargs and numbers and fits_kernel(*factor.all_input_nodes):
        return factor.all_input_nodes[0], float(value(numbers[0]))
    return factor, 0.0


def _gated_sum(total: Node) -> tuple[Node, Node, Node] | None:
    """The residual, the gate and the branch."""
    for product in total.all_input_nodes:
        residual = other_operand(total, "add", product)
        is_own = residual and alike(residual, total) and only_user(product)
        if residual and is_own and (operands := scaled_by_channel(product)):
            return residual, operands[1], operands[0]
    return None


def _replace_with_sum(
    tape: Tape, language: Language, total: Node, output: Node, args: tuple[object, ...], steps: tuple[Node, ...]
) -> None:
    target = kernel(language, "modulation", "add_adaptive_layer_norm")
    call = tape.add(output, target, *args, like=(value(output), value(total)))
    normed, summed = tape.item(output, call, 0, output), tape.item(output, call, 1, total)
    notes(normed).restrided = notes(summed).restrided = True
    tape.replace(output, normed, (*steps, total, *(term for term in total.all_input_nodes if term is not args[0])))
    tape.replace(total, summed)
