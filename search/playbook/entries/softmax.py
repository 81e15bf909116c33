"""Softmax keeps each row on the chip between its maximum, its sum and its division, and needs no casts around it."""

from collections.abc import Iterator

from kernelgrove.core.tape.graph import CASTS, Tape, alike
from kernelgrove.core.tape.regions import Region, regions_around
from kernelgrove.search.playbook.entries import Language, fits_kernel, kernel

TITLE = "Fuse softmax"
STAGE = 40
_WRITTEN_OUT = {"exp", "sum", "max", "amax", "getitem", "sub", "div", "mul", "reciprocal", "logsumexp", "detach"}


def rewrite(tape: Tape, language: Language) -> None:
    for region in find_softmaxes(tape):
        call = tape.add(region.output, kernel(language, "softmax"), region.source, like=region.output)
        tape.replace(region.output, call, region.steps)


def find_softmaxes(tape: Tape) -> Iterator[Region]:
    """Over the last dimension, called or written out."""
    for anchor in tape.find("softmax", "exp"):
        for region in regions_around(anchor, {"softmax", *_WRITTEN_OUT, *CASTS}, lambda *_: False, most_sides=0):
            fits = fits_kernel(region.source) and alike(region.source, region.output)
            if fits and region.identify({"softmax": lambda x: x.softmax(-1)}):
                yield region
                break
