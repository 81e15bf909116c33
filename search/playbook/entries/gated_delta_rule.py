"""The loop over chunks or tokens becomes one walk, whose state stays on the chip, with the norms of q and k in it."""

from dataclasses import replace

import torch
from torch import Tensor

from kernelgrove.core.tape import graph
from kernelgrove.core.tape.graph import Piece, Tape
from kernelgrove.core.tape.probes import MOVES, PRODUCTS, Computation, Role, identify
from kernelgrove.search.playbook.entries import Language, fits_kernel, kernel
from kernelgrove.search.playbook.entries._pieces import drop_single_joins, replace_results

TITLE = "Run the gated delta rule in chunks"
STAGE = 5
_DEEPEST = 256


def reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    scaled: bool = False,
    eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    (batch, length, heads, width), depth = value.shape, key.shape[-1]
    query, key = (x.repeat_interleave(heads // key.shape[2], 2) for x in (query, key))
    if eps is not None:
        query, key = (x * (x.square().sum(-1, keepdim=True) + eps).rsqrt() for x in (query, key))
    state = value.new_zeros(batch, heads, depth, width) if state is None else state
    out = torch.empty_like(value)
    for t in range(length):
        state = state * decay[:, t].reshape(batch, heads, -1, 1).exp()
        delta = (value[:, t] - (state * key[:, t, ..., None]).sum(-2)) * beta[:, t, :, None]
        state = state + key[:, t, ..., None] * delta[..., None, :]
        out[:, t] = (state * query[:, t, ..., None]).sum(-2)
    return out * depth**-0.5 if scaled else out, state


_KEYS = Role("blgk bglk", fill=lambda noise, sizes: noise / (4 * sizes["k"] ** 0.5))
_VALUES = Role("blhv bhlv")
_RULE = Computation(
    inputs={
        "query": _KEYS,
        "key": _KEYS,
        "value": _VALUES,
        "decay": Role("blh bhl", fill=lambda noise, _: -noise.sigmoid() / 4),
        "beta": Role("blh bhl", fill=lambda noise, _: noise.sigmoid()),
        "state": Role("bhkv bhvk", optional=True),
    },
    results=(_VALUES, Role("bhkv bhvk")),
    operators={
        *MOVES, *PRODUCTS, "sub", "rsub", "isub", "div", "pow", "square", "sqrt", "rsqrt", "exp", "normalize", "cumsum",
        "pad", "masked_fill", "tril", "triu", "eye", "ones", "linalg_solve_triangular", "linalg_inv", "inverse",
    },
    small={"l": 7, "b": 2, "k": 5, "v": 3},
    reference=reference,
)  # fmt: skip
_BY_CHANNEL = replace(_RULE, inputs={**_RULE.inputs, "decay": replace(_RULE.inputs["decay"], layouts="blhk bhlk")})


def rewrite(tape: Tape, language: Language) -> None:
    for step in tape.find("piece"):
        assert isinstance(step.target, Piece)
        small = sorted(constant for constant in step.target.constants if 0 < constant < 0.01)
        # `F.normalize` bounds the norm from below, which is as good as adding the square of its epsilon.
        epsilons = [None, *small, *(eps**2 for eps in small)]
        variants = [{"scaled": on, "eps": eps} for on in (True, False) for eps in epsilons]
        match = identify(tape, step, _RULE, variants) or identify(tape, step, _BY_CHANNEL, variants)
        if not (match and fits_kernel(*match.inputs.values())):
            continue
        values, depth = graph.value(match.inputs["value"]), graph.value(match.inputs["key"]).shape[-1]
        if depth <= _DEEPEST and all(
            graph.value(old).dtype == values.dtype for old, _ in filter(None, match.results[:1])
        ):
            inputs = [match.inputs.get(name) for name in _RULE.inputs]
            settings = {"scale": depth**-0.5 if match.variant["scaled"] else 1.0, "eps": match.variant["eps"]}
            like = (values, values.new_empty(len(values), values.shape[2], depth, values.shape[3], dtype=torch.float32))
            call = tape.add(step, kernel(language, "gated_delta_rule"), *inputs, like=like, **settings)
            drop_single_joins(tape, match)
            replace_results(tape, step, match, call)
