"""A BatchNorm that follows no convolution takes one pass, with the residual and the activation after it."""

from kernelgrove.core.tape.graph import Tape, argument
from kernelgrove.search.playbook.entries import Language, kernel
from kernelgrove.search.playbook.entries._epilogues import Fusion, batch_norm_options, take_epilogue

TITLE = "Fuse BatchNorm with its activation"
STAGE = 24


def rewrite(tape: Tape, language: Language) -> None:
    for node in tape.find("batch_norm"):
        if options := batch_norm_options(node):
            fusion = Fusion(argument(node, 0, "input"), node, [node], options)
            take_epilogue(fusion)
            fusion.replace(tape, kernel(language, "conv", "batch_norm"))
