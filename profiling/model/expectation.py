"""What a call should give, and how far from that a right result may lie."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelgrove.core.recording import Call, tensors
from kernelgrove.core.types import Verdict
from kernelgrove.core.verify.tolerance import MORE_DRAWS, Conditioning, compare, floor, is_few, rows
from kernelgrove.profiling.model.outputs import Named, same, shuffled

Run = Callable[[Call], Named]
_CHOICES = frozenset({"argmax", "argmin", "argsort", "kthvalue", "max", "min", "multinomial", "sort", "topk"})
_MODEL_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, AssertionError)
_MANY_ROWS = 32
_FEWEST_DRAWS = 16


@dataclass(frozen=True)
class Expectation:
    eager: Named
    redrawn: tuple[Named, ...]
    """Eager under other seeds, if it draws random numbers."""
    chosen: frozenset[str]
    """The tensors that depend on a choice among values, as in routing, where one rounding can change a whole row."""
    exact: Named | None = None
    """None where the code runs in no higher precision."""
    unluckier: tuple[Named, ...] = ()
    """The exact tensors of few numbers, with the errors that eager made on other inputs."""

    def is_random(self, name: str) -> bool:
        return any(name in draw and not same(draw[name], self.eager[name]) for draw in self.redrawn)


class OtherChoices(TorchFunctionMode):
    """Changes every index that is picked by comparing floating-point values, while `counts()`."""

    def __init__(self, counts: Callable[[], bool]) -> None:
        super().__init__()
        self.counts, self.seen = counts, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_choice = getattr(function, "__name__", "") in _CHOICES and args and args[0].is_floating_point()
        if is_choice and self.counts() and _indices(result):
            other = function(args[0].flip(list(range(args[0].ndim))), *args[1:], **kwargs or {})
            _indices(result)[0].copy_(_indices(other)[0])
            self.seen = True
        return result


def expect(run: Callable[[int], Named], counts: Callable[[], bool] = lambda: True) -> Expectation:
    """`run` takes a seed, and seeds torch with it before it starts. Choices are ignored unless `counts()`."""
    eager = run(0)
    after = _random_state()
    torch.manual_seed(0)
    redrawn = () if all(map(torch.equal, after, _random_state())) else (run(1), run(2))
    other: Named = {}
    with OtherChoices(counts) as choices, suppress(*_MODEL_ERRORS):
        other = run(0)
    chosen = (name for name in eager if name not in other or not same(other[name], eager[name]))
    return Expectation(eager, redrawn, frozenset(chosen if choices.seen else ()))


def with_exact(expectation: Expectation, call: Call, run_exact: Run, run_eager: Run | None) -> Expectation:
    """Without `run_eager`, no shuffled input is tried."""
    try:
        exact = run_exact(call)
    except torch.OutOfMemoryError:  # Against eager alone, right kernels would be refused for eager's own error.
        raise
    except _MODEL_ERRORS:  # The code insists on its own dtype.
        return expectation
    unluckier = _unluckier(expectation.eager, exact, call, run_exact, run_eager) if run_eager else ()
    return replace(expectation, exact=exact, unluckier=unluckier)


def _unluckier(eager: Named, exact: Named, call: Call, run_exact: Run, run_eager: Run) -> tuple[Named, ...]:
    """For tensors of few numbers, eager's error is drawn again on shuffled inputs, since tokens cannot be moved."""
    few = [name for name, tensor in eager.items() if is_few(tensor) and name in exact]
    draws: list[Named] = []
    with suppress(*_MODEL_ERRORS):
        while few and len(draws) < MORE_DRAWS and (twin := shuffled(call, len(draws) + 1)):
            narrow, wide = run_eager(twin), run_exact(twin)
            alike = [name for name in few if narrow[name].shape == wide[name].shape == exact[name].shape]
            draws.append({name: exact[name] + (narrow[name] - wide[name]).nan_to_num(0, 0, 0) for name in alike})
            # Far below the floor, as in float32, the errors make no difference.
            errors = [distance(draw[name], exact[name]) / floor(eager[name].dtype) for draw in draws for name in draw]
            if len(draws) > 1 and max(errors, default=0) < 0.1:
                break
    return tuple(draws)


def wider_than(value: Any) -> torch.dtype:
    is_narrow = any(tensor.is_floating_point() and tensor.element_size() < 4 for _, tensor in tensors(value))
    return torch.float32 if is_narrow else torch.float64


def judge(actual: Named, expected: Expectation, stock: Sequence[Named] = (), noisy: Collection[str] = ()) -> Verdict:
    """The first fault, or else the verdict with the largest error. `stock` holds torch.compile's results."""
    for name in expected.eager.keys() - actual.keys():
        return Verdict(False, f"{name} is missing, or was not updated")
    for name in actual.keys() - expected.eager.keys():
        return Verdict(False, f"{name[:200]} was made or changed, which the reference does not do")
    return worst([_judge_tensor(name, actual[name], expected, stock, name in noisy) for name in expected.eager])


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    refusal = next((verdict for verdict in verdicts if not verdict.accepted), None)
    return refusal or max(verdicts, key=lambda v: v.error or 0, default=Verdict(True, "there is no tensor to compare"))


def distance(tensor: Tensor, exact: Tensor) -> float:
    """Relative, over the elements that are finite in both."""
    finite = tensor.isfinite() & exact.isfinite()
    size = rows(exact.where(finite, 0)).norm()
    return float((rows(tensor.where(finite, 0)) - rows(exact.where(finite, 0))).norm() / size) if size else 0


def _judge_tensor(name: str, actual: Tensor, expected: Expectation, stock: Sequence[Named], is_noise: bool) -> Verdict:
    eager, is_random = expected.eager[name], expected.is_random(name)

    def alike(results: Sequence[Named]) -> list[Tensor]:
        return [named[name].to(eager.device) for named in results if name in named and named[name].shape == eager.shape]

    exact = next(iter(alike([expected.exact or {}])), eager)
    # The first calibrating result tells the tolerance how many whole numbers may differ.
    first, *others = alike([*expected.redrawn, expected.eager, *stock, *expected.unluckier])
    may_jump = name in expected.chosen or is_random or eager.dtype == torch.bool
    jumps = _jumps(exact, eager) if may_jump and eager.numel() else None
    verdict = compare(name, actual.to(eager.device), exact, first, *others, conditioning=jumps)
    if verdict.accepted or verdict.error is None or verdict.eager_error is None or not (is_noise or is_random):
        return verdict
    # Rows of noise scatter too widely for the rule on rows, and a few draws say nothing of the next.
    if verdict.error <= 3 * verdict.eager_error or (is_random and eager.numel() < _FEWEST_DRAWS):
        return replace(verdict, accepted=True, reason=f"{name} is as far from the reference as eager itself")
    return verdict


def _jumps(exact: Tensor, eager: Tensor) -> Conditioning:
    """Any row may be one that jumped. The tolerance leaves out only a few percent, each within four times its jump."""
    sizes = rows(exact).nan_to_num(0, 0, 0).norm(dim=1)
    if not eager.is_floating_point():
        return Conditioning(torch.zeros_like(sizes), torch.ones_like(sizes))
    # Where the few rows left out could be all there are, they must stay close.
    return Conditioning(torch.zeros_like(sizes), sizes / (2 if len(sizes) >= _MANY_ROWS else 12))


def _random_state() -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def _indices(result: Any) -> list[Tensor]:
    return [tensor for _, tensor in tensors(result) if not tensor.is_floating_point()]
