"""A product reads its weight where it lies, in a way that suits its number of rows."""

from kernelgrove.core.tape.graph import Tape
from kernelgrove.search.playbook.entries import Language
from kernelgrove.search.playbook.entries._linears import call_linear, fewest_rows, find_linears

TITLE = "Use the product kernel"
STAGE = 55
_FEW_ROWS = 16  # With more, a GPU's plain product is fastest on cuBLAS.


def rewrite(tape: Tape, language: Language) -> None:
    for fusion, weights in find_linears(tape):
        if language == "cpp" or fewest_rows(fusion.x) <= _FEW_ROWS:
            call_linear(tape, language, fusion, weights)
