"""The `forward` that stands on a patched module: a kernel where every guard holds, the original code otherwise."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ._collecting import COLLECTED, collected, hooked_outputs
from ._conditions import TRACED, is_capturing, is_replaced, is_traced, obstacle, other_step, unfit_context
from ._facts import Survey, difference
from ._stand_in import StandIn
from ._tally import Tally
from ._target import Target
from ._watch import has_changed, watch
from ._weights import Weights

UNREADABLE = "its guard reads a tensor, which cannot be done inside torch.compile or another CUDA graph"

_reviewing = threading.RLock()


class Patch(StandIn):
    # Until the first review. What a review finds is tied to one module's tensors, so a copy starts from these again.
    usable: tuple[Target, ...] = ()
    traced: Target | str | None = None
    _watcher: Callable[[], bool | None] = staticmethod(lambda: True)
    _refusal = ""
    _hooked: tuple[str, ...] = ()
    _outline: tuple[Any, ...] = ()

    def __init__(self, module: nn.Module, targets: Sequence[Target], tally: Tally) -> None:
        super().__init__(module, tally)
        self.targets = tuple(targets)
        self._trains = any("training" in target.guards for target in targets)
        self._weights = Weights(module)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in vars(Patch)}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._trace(args, kwargs)
        if has_changed(self._watcher):
            if is_traced():  # The weights may be a transform's, which have no memory to watch or to lay out.
                self.tally.fall_back(TRACED, is_lasting=True)
                return self.original(*args, **kwargs)
            self.review()
        if (step := self.tally.step) is not None and step.is_mine():
            return step.call(self, args, kwargs)
        return self.run(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tally = self.tally
        if (rehearsal := tally.rehearsal) is not None and rehearsal.is_mine():
            return rehearsal.call(self, args, kwargs)
        choice = self.choose(args, kwargs, _read)
        if type(choice) is Target:
            tally.served[choice.name] += 1
            return choice.forward(self.module, *args, **kwargs)
        result = self.original(*args, **kwargs)
        is_lasting = self._stays_unfit() or bool(unfit_context(self.module, args, kwargs, self._trains))
        tally.fall_back(str(choice), is_lasting=is_lasting)
        return result

    def _stays_unfit(self) -> bool:
        """After a call. One that has changed the module, as by filling a table, may have made it fit."""
        return not self.usable and not has_changed(self._watcher)

    def choose(self, args: tuple[Any, ...], kwargs: dict[str, Any], read: Callable[[Any], bool | None]) -> Target | str:
        """The target for this call, or the reason that there is none. `read` is given what `serves` returns."""
        if not self.usable:
            return self._refusal
        reasons = unfit_context(self.module, args, kwargs, self._trains)
        if reasons is not None:
            return reasons
        for output in self._hooked:
            if output in collected():
                return COLLECTED
        for target in self.usable:
            reason = target.check(args, kwargs)
            if self._trains and reason is None:
                reason = other_step(target.guards["training"], self.module, args, kwargs)
            if reason is None:
                serves = target.serves is None or read(target.serves(self.module, *args, **kwargs))
                if serves:
                    return target
                reason = UNREADABLE if serves is None else "serves() declined the call"
            reasons = f"{reasons}; {target.name}: {reason}" if reasons else f"{target.name}: {reason}"
        return f"{reasons}; {self._refusal}" if self._refusal else str(reasons)

    def review(self) -> None:
        """Finds which targets fit the module as it is now, and has them lay out its weights."""
        with _reviewing:
            if not has_changed(self._watcher):
                return
            self._watcher = Patch._watcher  # The old one holds any replaced module, whose weights look like aliases.
            survey = Survey(self.module)
            survey.facts |= self._weights.own_layouts()
            blocked = "forward was replaced" if is_replaced(self.module, self.previous) else obstacle(survey.modules)
            refusals = {t.name: blocked or difference(t.guards, survey) or t.load() for t in self.targets}
            fitting = [target for target in self.targets if not refusals[target.name]]
            if fitting:
                refusals |= self._weights.arrange(fitting)
                if remark := self._weights.remark():
                    self.tally.warn(f"calls are slower than they could be, because {remark}")
                survey = Survey(self.module) if any(target.prepare for target in fitting) else survey
            elif self._weights.restore(only_strides=True):  # As in training, where an optimizer expects the old ones.
                survey = Survey(self.module)
            self._refusal = "; ".join(f"{name}: {reason}" for name, reason in refusals.items() if reason)
            self.usable = tuple(target for target in fitting if not refusals[target.name])
            self._outline, self._hooked = _outline(survey), hooked_outputs(survey.modules)
            self._watcher = self._weights.watching(watch(survey))

    # Makes torch.compile run it while tracing, as `assume_constant_result` does after a second of imports.
    review._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def refresh(self) -> None:
        self.review()

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs once for each compilation. What it reads becomes torch.compile's own guards."""
        self.review()
        fits = _fits(self.module, self._outline)
        choice = self.choose(args, kwargs, _read_constant) if fits else "the module changed while it was compiled"
        self.traced = choice  # A count would be read, and so compile again on every call. See `settle`.
        if isinstance(choice, Target):
            return choice.plain_forward(self.module, *args, **kwargs)
        return self.original(*args, **kwargs)

    def settle(self) -> None:
        """Counts the latest call that ran inside compiled code, if it is not counted yet."""
        choice, self.traced = self.traced, None
        if choice is None:
            return
        if self.tally.rehearsal is not None and self.tally.rehearsal.is_mine():
            self.tally.rehearsal.count(choice)
        elif isinstance(choice, Target):
            self.tally.served[choice.name] += 1
        else:
            self.tally.fall_back(choice, is_lasting=self._stays_unfit())

    def remove(self) -> None:
        super().remove()
        self._weights.restore()
        self.tally.patches -= 1


def _read(answer: Any) -> bool | None:
    return None if isinstance(answer, torch.Tensor) and is_capturing() else bool(answer)


def _read_constant(answer: Any) -> bool | None:
    return None if isinstance(answer, torch.Tensor) else bool(answer)


def _outline(survey: Survey) -> tuple[Any, ...]:
    kinds = tuple((_steps(path), type(module), "forward" in vars(module)) for path, module in survey.modules.items())
    values = tuple((_steps(path), value) for path, value in survey.values.items() if "[" not in path)
    root = survey.modules[""]
    weights = tuple((_steps(path), weight.dtype) for path, weight in (*root.named_parameters(), *root.named_buffers()))
    return kinds[1:], values, weights


def _fits(root: nn.Module, outline: tuple[Any, ...]) -> bool:
    """No generator expressions: torch.compile confuses those of two packages that both hold this file."""
    kinds, values, weights = outline
    for steps, kind, has_forward in kinds:
        module = _at(root, steps)
        if type(module) is not kind or ("forward" in module.__dict__) != has_forward:
            return False
    for steps, value in values:
        if _at(root, steps) != value:
            return False
    for steps, dtype in weights:  # noqa: SIM110
        if _at(root, steps).dtype != dtype:
            return False
    return True


def _steps(path: str) -> tuple[str, ...]:
    return tuple(path.split("."))


def _at(value: Any, steps: tuple[str, ...]) -> Any:
    for step in steps:
        value = getattr(value, step)
    return value
