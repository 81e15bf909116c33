"""A linear layer with a BatchNorm over its tokens runs as a pointwise convolution, which takes over that norm."""

from dataclasses import replace

from torch.fx import Node

from kernelgrove.core.tape.graph import Tape, alike, argument, notes, only_user, op, users, value
from kernelgrove.search.playbook.entries import Language, fits_kernel, kernel
from kernelgrove.search.playbook.entries._epilogues import Fusion, batch_norm_options, take_epilogue

TITLE = "Fuse BatchNorm over tokens"
STAGE = 24


def rewrite(tape: Tape, language: Language) -> None:
    for norm in tape.find("batch_norm") if language == "triton" else ():
        options, flat, tokens = batch_norm_options(norm, rank=2), argument(norm, 0, "input"), only_user(norm)
        if not (options and tokens and op(flat) in ("flatten", "reshape") and op(tokens) in ("reshape", "reshape_as")):
            continue
        product = argument(flat, 0, "input")
        is_private = only_user(flat) and tokens.args[0] is norm and set(users(product)) <= {flat, tokens}
        if op(product) == "linear" and is_private and alike(tokens, product) and value(tokens).ndim == 3:
            fusion = Fusion(argument(product, 0, "input"), tokens, [product, flat, norm, tokens], options)
            take_epilogue(fusion)
            if value(flat).shape[1] == value(product).shape[2]:
                _replace(tape, fusion, argument(product, 1, "weight"), argument(product, 2, "bias"))


def _replace(tape: Tape, fusion: Fusion, weight: Node, bias: Node | None) -> None:
    output = fusion.output
    addends = {name: fusion.options[name] for name in ("residual", "skip") if name in fusion.options}
    if not fits_kernel(fusion.x, weight, *filter(None, [bias])) or not all(alike(a, output) for a in addends.values()):
        return

    def as_row(tokens: Node) -> Node:
        return tape.add(output, "unsqueeze", tape.add(output, "transpose", tokens, 1, 2), 2)

    options = fusion.options | {name: as_row(addend) for name, addend in addends.items()}
    filters = tape.add(output, "reshape", weight, *value(weight).shape, 1, 1)
    target = replace(kernel("triton", "conv"), alias="pointwise_conv")
    row = tape.add(output, target, as_row(fusion.x), filters, bias, like=value(output).mT.unsqueeze(2), **options)
    result = tape.add(output, "transpose", tape.add(output, "squeeze", row, 2), 1, 2, like=output)
    notes(result).restrided = not value(output).is_contiguous()
    tape.replace(output, result, fusion.steps)
