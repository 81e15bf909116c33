"""The worker that runs the target's own code, as it is and in high precision. It never loads a candidate."""

import contextlib
import random
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kernelgrove.core.recording import clone, tensors
from kernelgrove.core.training.gradients import precision_of
from kernelgrove.core.verify import conditioning
from kernelgrove.core.verify.judge import DRAWN, EXACT
from kernelgrove.core.verify.leaves import arguments
from kernelgrove.core.verify.observe import Observation, Watch, change
from kernelgrove.core.verify.precision import in_float64
from kernelgrove.core.verify.stage import attributes
from kernelgrove.core.verify.tolerance import floor, widen
from kernelgrove.core.verify.trials import Trial
from kernelgrove.core.verify.values import unexpanded
from kernelgrove.core.workload import seed_everything
from kernelgrove.profiling.evaluation.runner import Runner
from kernelgrove.profiling.evaluation.source import Expected, Outline


class Reference(Runner):
    def outline(self) -> Outline:
        found = [[tensor for _, tensor in tensors(call)] for call in self.calls]
        shapes = (", ".join(str(list(tensor.shape)) for tensor in each[:3]) for each in found)
        sizes = tuple(text + getattr(call, "remark", "") for text, call in zip(shapes, self.calls, strict=True))
        call_bytes = tuple(sum(tensor.untyped_storage().nbytes() for tensor in each) for each in found)
        weight_bytes = sum(tensor.nbytes for tensor in self.loaded.state.recorded.values())
        return Outline(len(self.loaded.recording.calls), sizes, call_bytes, weight_bytes)

    def expect(self, trial: Trial, file: Path) -> Expected | None:
        """None for a trial that has nothing to vary."""
        natures = (*self.inputs(trial.call).natures, *self.loaded.state.natures.values())
        roles = {nature.role for nature in natures}
        applies = {"masks": "mask" in roles, "indices": any(n.role == "index" for n in self.inputs(trial.call).natures)}
        if not (applies | {"layer indices": bool(self.loaded.recording.indices)}).get(trial.other, True):
            return None
        seed_everything(0)
        untouched = self._random_state()
        if not self._earlier:  # A reference that reuses its own output shows that only from its second call on.
            self.observe(trial, None)
        seen = self.observe(trial, None)
        is_stateful = any("`self." in name for name in (*seen.tensors, *seen.facts))
        names = (*seen.tensors, *seen.facts)
        draws = self.draw(trial, None, list(seen.tensors)) if self._random_state() != untouched else {}
        draws = {name: each for name, each in draws.items() if change(each[:1].expand_as(each).contiguous(), each)}
        _, exact = self._exact(trial, seen)
        seen.tensors.update({DRAWN + name: each for name, each in draws.items()})
        seen.tensors.update({EXACT + name: tensor for name, tensor in exact.items()})
        seen.save(file)
        return Expected(names, tuple(draws), is_stateful)

    def condition(self, trial: Trial, file: Path) -> None:
        seen = self.observe(trial, None)
        precision, _ = self._exact(trial, seen)
        found = (*(tensor for _, tensor in tensors(self.calls[trial.call])), *self.loaded.state.recorded.values())
        autocast = precision_of(found, getattr(self.calls[trial.call], "autocast", "")) or torch.float32
        coarsest = max((autocast, *(t.dtype for t in found if t.element_size() > 1)), key=floor)
        measured = conditioning.measure(partial(self._run, trial, seen, precision), coarsest)
        # Behind a saturated activation, other inputs alone would be rounded just alike.
        eager, exact = (partial(self._run, trial, seen, each, moves_weights=True) for each in (None, precision))
        usual = conditioning.usual_errors(eager, exact, seen.tensors, coarsest)
        parts = {name: [c.drift, c.jump, usual.get(name, torch.zeros_like(c.jump))] for name, c in measured.items()}
        Observation({name: torch.stack(each) for name, each in parts.items()}).save(file)

    def _exact(self, trial: Trial, eager: Observation) -> tuple[torch.dtype | None, dict[str, Tensor]]:
        """In the highest precision that the code allows. With none, eager is its own truth."""
        for precision in (torch.float64, torch.float32):
            with contextlib.suppress(Exception):
                exact = self._run(trial, eager, precision, lambda _: None)
                alike = [
                    name
                    for name, tensor in eager.tensors.items()
                    if name in exact and exact[name].shape == tensor.shape
                ]
                halves = [name for name in alike if floor(eager.tensors[name].dtype) > floor(torch.float32)]
                return precision, {name: exact[name].float() if name in halves else exact[name] for name in alike}
        return None, {}

    def _run(
        self,
        trial: Trial,
        eager: Observation,
        precision: torch.dtype | None,
        jitter: conditioning.Jitter,
        moves_weights: bool = False,
    ) -> dict[str, Tensor]:
        call = self.stage(trial)
        module, call = widen((self.loaded.module, call), precision) if precision else clone((self.loaded.module, call))
        inputs = self.inputs(trial.call)
        data = [t for (_, t), nature in zip(tensors(call), inputs.natures, strict=True) if nature.role == "data"]
        data += module.parameters() if moves_weights or not data else ()
        for tensor in {id(t): t for t in data if t.is_floating_point()}.values():
            jitter(unexpanded(tensor))
        weights = {f"self.{name}": t for name, t in (*module.named_parameters(), *module.named_buffers())}
        is_stateful = any("`self." in name for name in eager.tensors)

        def state() -> dict[str, object]:
            buffers = {f"self.{name}": tensor for name, tensor in module.named_buffers()}
            return arguments(module, call) | (attributes(module) | weights | buffers if is_stateful else {})

        watch = Watch(state)
        seed_everything(0)
        with in_float64() if precision == torch.float64 else contextlib.nullcontext():
            result = call.into(module)
        return watch.observe(result, eager.tensors).tensors

    def _random_state(self) -> object:
        on_gpu = torch.cuda.get_rng_state().tolist() if self.is_gpu else None
        return torch.get_rng_state().tolist(), on_gpu, random.getstate(), repr(np.random.get_state())
