"""Jobs that run the unmodified model, eagerly and in high precision, and judge other runs' outputs against that."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from kernelgrove.core import recording
from kernelgrove.core.recording import Call, clone, tensors
from kernelgrove.core.types import Device, Verdict
from kernelgrove.core.verify.forcing import forced, generators
from kernelgrove.core.verify.tolerance import floor, widen
from kernelgrove.core.workload import Workload
from kernelgrove.profiling.lock import untimed
from kernelgrove.profiling.model.check import Character
from kernelgrove.profiling.model.expectation import (
    Expectation,
    distance,
    expect,
    judge,
    wider_than,
    with_exact,
    worst,
)
from kernelgrove.profiling.model.outputs import SHUFFLED, TIMED, Named, cases, group_of, observe, same
from kernelgrove.profiling.model.stock import open_workload
from kernelgrove.profiling.observe import watch

_NOISE_SHARE = 0.25
_SMALL_FLOORS = 10


@dataclass(frozen=True)
class Reference:
    cases: dict[str, Expectation]
    noisy: frozenset[str]
    """The outputs in which eager's own error is near the distance between two inputs' outputs."""


def make_reference_beside_the_search(snapshot: str, device: Device, file: Path, shuffles: bool) -> Character:
    """On a CPU it takes half of the cores. Two teams on all of them would mostly spin, each waiting for itself."""
    if not device.is_gpu:
        torch.set_num_threads(max(torch.get_num_threads() // 2, 1))
    return make_reference(snapshot, device, file, shuffles)


def make_reference(snapshot: str, device: Device, file: Path, shuffles: bool = True) -> Character:
    workload = open_workload(snapshot, device)

    def look(model: Workload, call: Call, seed: int = 0) -> Named:
        # For one call at a time, since the search's timings wait meanwhile.
        with nullcontext() if any(weight.is_cpu for weight in model.model.parameters()) else untimed(device):
            return observe(model, call, own_loop, seed)

    with untimed(device):
        uses_library = _calls_generate(workload)
        own_loop = not uses_library and _has_own_loop(workload)
    inputs = [case for case in cases(workload) if shuffles or case.name != SHUFFLED]
    generates = uses_library or own_loop
    expected = {case.name: _expect(workload, partial(look, workload, case.call), generates) for case in inputs}

    def with_exacts(on_card: bool) -> dict[str, Expectation]:
        wide, to_wide = _widened(workload, on_card)

        def exact(call: Call) -> Named:
            return look(wide, clone(call, to_wide))

        eager = partial(look, workload) if shuffles else None
        return {case.name: with_exact(expected[case.name], case.call, exact, eager) for case in inputs}

    try:
        expected = with_exacts(device.is_gpu)
    except torch.OutOfMemoryError:  # The search shares the card.
        expected = with_exacts(on_card=False)
    noise = _noise(expected[TIMED], expected.get(SHUFFLED))
    recording.save(Reference(expected, frozenset(noise)), file)
    return Character(tuple(expected), own_loop, _remarks(expected[TIMED], noise), uses_library)


def judge_outputs(reference_file: Path, file: Path, stock_files: Sequence[Path], names: Sequence[str]) -> Verdict:
    reference: Reference = recording.load(reference_file)
    actual, stock = load_file(file), [load_file(other) for other in stock_files]
    verdicts = []
    for name in names:
        expected = reference.cases[name]
        sound = [named for saved in stock if _is_sound(named := group_of(saved, name), expected)]
        verdict = judge(group_of(actual, name), expected, sound, reference.noisy)
        verdicts.append(replace(verdict, reason=f"On {name}, {verdict.reason}."))
    return worst(verdicts)


def _expect(workload: Workload, run: Callable[[int], Named], generates: bool) -> Expectation:
    inside: list[None] = []
    with ExitStack() as hooks:
        for module in generators(workload.model) or [workload.model] if generates else ():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: inside.append(None)))
            hooks.enter_context(module.register_forward_hook(lambda *_: inside.clear()))
        # A choice outside a generating model is its loop picking the next token, which forcing has settled.
        return expect(run, lambda: bool(inside) or not generates)


def _calls_generate(workload: Workload) -> bool:
    """Whether it generates through Transformers."""
    if not generators(workload.model):
        return False
    with forced(workload.model) as steps:
        workload(clone(workload.calls[0]))
    return bool(steps)


def _has_own_loop(workload: Workload) -> bool:
    """Whether `run` calls the model again and again with tokens that change."""
    if workload.run is None:
        return False
    tokens: dict[str, list[Tensor]] = defaultdict(list)

    def note(_: str, call: Call) -> None:
        for name, tensor in tensors(call):
            if not tensor.is_floating_point() and len(tokens[name]) < 2:
                tokens[name].append(tensor.clone())

    watch(workload, workload.calls[0], note, paths=[""])
    if all(len(seen) < 2 or same(*seen) for seen in tokens.values()):
        return False
    # A sampler for diffusion has integer steps that change too, and gives back an image.
    result = [tensor for _, tensor in tensors(workload(clone(workload.calls[0])))]
    return not result or any(not tensor.is_floating_point() for tensor in result)


def _widened(workload: Workload, on_card: bool) -> tuple[Workload, partial[Tensor]]:
    """On the CPU, if the wider weights would leave the card no room to run."""
    size = sum(weight.nbytes for weight in workload.model.parameters())
    fits = on_card and 3 * size < torch.cuda.mem_get_info()[0]
    is_autocast = workload.training and workload.training.autocast  # That would narrow float32 again.
    dtype = torch.float64 if is_autocast else wider_than((workload.model, workload.calls))
    convert = partial(_widen, dtype, None if fits else "cpu")
    return replace(workload, model=clone(workload.model, convert), calls=(), unseen=()), convert


def _widen(dtype: torch.dtype, device: str | None, flat: Tensor) -> Tensor:
    return widen(flat.to(device or flat.device), dtype)


def _noise(timed: Expectation, shuffled: Expectation | None) -> dict[str, str]:
    found, twin = {}, shuffled and shuffled.exact
    for name, exact in (timed.exact or {}).items():
        eager = timed.eager.get(name)
        if eager is None or eager.shape != exact.shape or not eager.is_floating_point() or timed.is_random(name):
            continue
        has_twin = twin and name in twin and twin[name].shape == exact.shape
        error, apart = distance(eager, exact), distance(twin[name], exact) if twin and has_twin else 1
        if error > _NOISE_SHARE * apart and error > _SMALL_FLOORS * floor(eager.dtype):
            found[name] = f"eager's own error in {name} is {error:.2g}, and another input moves it by {apart:.2g}"
    return found


def _remarks(timed: Expectation, noise: dict[str, str]) -> str:
    remarks = [f"The model's output is noise, so comparing it tells little: {why}." for why in list(noise.values())[:1]]
    if any(timed.is_random(name) for name in timed.eager):
        remarks.append("The model draws random numbers, so its output is held only to its spread between seeds.")
    if timed.exact is None:
        remarks.append("The model runs in no higher precision, so eager is the reference.")
    return " ".join(remarks)


def _is_sound(stock: Named, expected: Expectation) -> bool:
    """A miscompiled stock mode must not widen the allowance."""
    for name, eager in expected.eager.items():
        exact = (expected.exact or {}).get(name, eager)
        if name in stock and eager.is_floating_point() and stock[name].shape == exact.shape == eager.shape:
            most = _SMALL_FLOORS * (distance(eager, exact) + floor(eager.dtype))
            if distance(stock[name], exact) > most or (eager.isfinite() & ~stock[name].isfinite()).any():
                return False
    return True
