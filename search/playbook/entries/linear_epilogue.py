"""A product applies its activation, gate and residual while the sums are on the chip, and writes its result once."""

from torch.fx import Node

from kernelgrove.core.tape.graph import Tape, alike, argument, notes, only_user, op, value
from kernelgrove.search.playbook.entries import Language
from kernelgrove.search.playbook.entries._activations import activation_after
from kernelgrove.search.playbook.entries._epilogues import Fusion, other_operand
from kernelgrove.search.playbook.entries._linears import call_linear, find_linears

TITLE = "Finish products inside their kernel"
STAGE = 42


def rewrite(tape: Tape, language: Language) -> None:
    for fusion, weights in find_linears(tape):
        if language == "triton" and op(only_user(fusion.output)) == "kernels.gated":
            continue  # Merged with its other branch, it is one product.
        _take_activation(fusion)
        for name, option in (("mul", "factor"), ("add", "residual")):
            step = only_user(fusion.output)
            other = None if option in fusion.options else other_operand(step, name, fusion.output)
            # On a GPU, an operand that broadcasts in any other way would be copied out in full.
            if step and other and (language == "cpp" or alike(other, step) or _is_one_row(other)):
                fusion.take(step, **{option: other})
        if fusion.options:
            call_linear(tape, language, fusion, weights)


def _is_one_row(node: Node) -> bool:
    return all(set(shape[:-1]) <= {1} for shape in notes(node).sizes or [value(node).shape])


def _take_activation(fusion: Fusion) -> None:
    step = only_user(fusion.output)
    if step and op(step) == "kernels.gated" and step.args[0] is fusion.output and alike(step.args[1], step):
        if step.args[1] is not fusion.output:
            fusion.take(step, activation=argument(step, 2, "activation"), factor=step.args[1])
        return
    activation, output, steps = activation_after(fusion.output)
    if steps:
        fusion.steps += steps
        fusion.take(output, activation=activation)
