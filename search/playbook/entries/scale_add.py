"""A layer scale or a gate on the channels takes one pass with the residual and the activation after it."""

from torch.fx import Node

from kernelgrove.core.tape.graph import Tape, alike, notes, only_user, value
from kernelgrove.search.playbook.entries import Language, fits_kernel, kernel
from kernelgrove.search.playbook.entries._activations import activation_after
from kernelgrove.search.playbook.entries._epilogues import is_channels_last, is_per_channel, other_operand, permutation

TITLE = "Fuse the scale with its residual"
STAGE = 45


def rewrite(tape: Tape, language: Language) -> None:
    for product in tape.find("mul"):
        if operands := scaled_by_channel(product):
            _fuse(tape, language, product, *operands)


def scaled_by_channel(product: Node) -> tuple[Node, Node] | None:
    """A tensor, and its factor: one value for each channel, and perhaps for each item of the batch."""
    for x in product.all_input_nodes:
        factor = other_operand(product, "mul", x)
        if factor and fits_kernel(x) and not alike(factor, x) and value(x).ndim >= 3 and value(factor).numel() > 1:
            if value(x).ndim == 4 and is_per_channel(factor, x):
                return (x, factor) if is_channels_last(x) else None
            shapes = [((1,) * value(x).ndim + shape)[-value(x).ndim :] for shape in notes(factor).sizes]
            if shapes and all(set(shape[1:-1]) == {1} and shape[-1] > 1 for shape in shapes):
                return x, factor
    return None


def _fuse(tape: Tape, language: Language, product: Node, x: Node, factor: Node) -> None:
    steps, total = [product], only_user(product)
    if total and permutation(total) == (0, 3, 1, 2) and value(factor).ndim == 1 and value(factor).shape[0] > 1:
        steps, total = [product, total], only_user(total)
    addend = other_operand(total, "add", steps[-1])
    steps = [*steps, total] if total and addend else [product]
    activation, output, more = activation_after(steps[-1])
    if not addend and not more:
        return
    if len(steps) == 3:  # The scale came before the image was turned back to channels first.
        x = tape.add(output, "permute", x, 0, 3, 1, 2, like=steps[1])
        factor = tape.add(output, "reshape", factor, -1, 1, 1)
    options = {"activation": activation} if more else {}
    call = tape.add(output, kernel(language, "modulation", "scale_add"), x, factor, addend, like=output, **options)
    notes(call).restrided = True
    tape.replace(output, call, (*steps, *more))
