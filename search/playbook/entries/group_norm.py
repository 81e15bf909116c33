"""GroupNorm and its activation take two passes, one for the moments and one to write, in either memory format."""

from kernelgrove.core.tape.graph import Tape, argument, notes, value
from kernelgrove.search.playbook.entries import Language, fits_kernel, kernel
from kernelgrove.search.playbook.entries._activations import activation_after
from kernelgrove.search.playbook.entries._epilogues import is_channels_last

TITLE = "Fuse GroupNorm with its activation"
STAGE = 30


def rewrite(tape: Tape, language: Language) -> None:
    for norm in tape.find("group_norm"):
        if fits_kernel(norm, argument(norm, 0, "input")):
            activation, output, steps = activation_after(norm)
            args = [argument(norm, at, name) for at, name in enumerate(("input", "num_groups", "weight", "bias"))]
            options = {"eps": argument(norm, 4, "eps", 1e-5), "activation": activation}
            if language == "triton" and value(norm).ndim == 3 and is_channels_last(args[0]):
                # As an image of one row, it stays channels last.
                row, like = tape.add(norm, "unsqueeze", args[0], 2), value(output).unsqueeze(2)
                image = tape.add(norm, kernel(language, "group_norm"), row, *args[1:], like=like, **options)
                notes(call := tape.add(norm, "squeeze", image, 2, like=output)).restrided = True
            else:
                call = tape.add(norm, kernel(language, "group_norm"), *args, like=output, **options)
            tape.replace(output, call, (norm, *steps))
