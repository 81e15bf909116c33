"""The loop over tokens becomes one scan, whose states stay on the chip and are never written out for each token."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from kernelgrove.core.tape.graph import Tape, value
from kernelgrove.core.tape.probes import MOVES, PRODUCTS, Computation, Match, Role, identify
from kernelgrove.search.playbook.entries import Language, fits_kernel, kernel
from kernelgrove.search.playbook.entries._pieces import before_widening, drop_single_joins, final_dtype, replace_results

TITLE = "Scan in one kernel"
STAGE = 5


def reference(
    x: Tensor,
    step: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor | None = None,
    gate: Tensor | None = None,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    softplus: bool = False,
    logarithmic: bool = False,
) -> tuple[Tensor, Tensor]:
    a, step = -a.exp() if logarithmic else a, step if bias is None else step + bias
    step = F.softplus(step) if softplus else step
    state = x.new_zeros(len(x), *a.shape) if state is None else state
    y = torch.zeros_like(x) if skip is None else x * skip
    for t in range(x.shape[1]):
        state = (step[:, t, :, None] * a).exp() * state + (step[:, t] * x[:, t])[..., None] * b[:, t, None]
        y[:, t] += (state * c[:, t, None]).sum(-1)
    return y if gate is None else y * F.silu(gate), state


_WIDE, _NARROW = "bld bdl lbd", "bln bnl lbn"
_SCAN = Computation(
    inputs={
        "x": Role(_WIDE),
        "step": Role(_WIDE, fill=lambda noise, _: noise + 1),
        "a": Role("dn", fill=lambda noise, _: -noise.sigmoid()),
        "b": Role(_NARROW),
        "c": Role(_NARROW),
        "skip": Role("d", optional=True),
        "gate": Role(_WIDE, optional=True),
        "bias": Role("d", optional=True, fill=lambda noise, _: noise / 4),
        "state": Role("bdn", optional=True),
    },
    results=(Role(_WIDE), Role("bdn")),
    operators={*MOVES, *PRODUCTS, "exp", "softplus", "silu", "sigmoid"},
    small={"l": 7, "b": 2, "d": 5, "n": 3},
    reference=reference,
)
_VARIANTS = [{"softplus": s, "logarithmic": g} for s, g in itertools.product((False, True), repeat=2)]


def rewrite(tape: Tape, language: Language) -> None:
    for piece in tape.find("piece"):
        if (match := identify(tape, piece, _SCAN, _VARIANTS)) and fits_kernel(*match.inputs.values()):
            _replace(tape, piece, match, language)


def _replace(tape: Tape, piece: Node, match: Match, language: Language) -> None:
    inputs = {name: before_widening(node) for name, node in match.inputs.items()}
    x = value(inputs["x"])
    if match.variant["logarithmic"]:
        inputs["a"] = tape.add(piece, "neg", tape.add(piece, "exp", tape.add(piece, "float", inputs["a"])))
    drop_single_joins(tape, match)
    wide = any(final_dtype(y) != x.dtype for y, _ in filter(None, match.results[:1]))
    required = [inputs.pop(name) for name in ("x", "step", "a", "b", "c")]
    flags = {name: True for name, on in (("softplus", match.variant["softplus"]), ("wide", wide)) if on}
    like = (x.float() if wide else x, x.new_empty(len(x), *value(required[2]).shape, dtype=torch.float32))
    call = tape.add(piece, kernel(language, "selective_scan"), *required, like=like, **inputs, **flags)
    replace_results(tape, piece, match, call)
