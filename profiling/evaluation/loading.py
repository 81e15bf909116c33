"""Loads a recording, and puts a candidate in its module's place."""

import functools
import importlib
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from kernelgrove.core.errors import BadInput, KernelgroveError
from kernelgrove.core.recording import Recording, load
from kernelgrove.core.verify import environment
from kernelgrove.core.verify.counterparts import counterparts
from kernelgrove.core.verify.observe import change
from kernelgrove.core.verify.stage import State
from kernelgrove.core.verify.values import unexpanded
from kernelgrove.core.workload import import_file, seed_everything
from kernelgrove.profiling.evaluation.source import NO_MODEL_NEW, PACKAGE, Source

_functions_at_start = functools.cache(environment.functions)
_import_once = functools.cache(import_file)


class Loaded:
    """The target's own code, unless the source names a package or a rival."""

    def __init__(self, source: Source) -> None:
        torch.set_grad_enabled(False)
        if source.device.startswith("cuda"):
            torch.cuda.set_device(source.device)
        before_imports = _functions_at_start()
        if source.reference:
            _import_once(Path(source.reference))
        self.recording: Recording = load(source.recording)
        self.state = State(self.recording, source.device, is_standalone=bool(source.reference))
        self.module: nn.Module = self.recording.module
        self.unguarded: Callable[..., Any] = self.module
        """For graph capture, in which the runtime cannot read a guard's tensor."""
        self.unmatched: tuple[str, ...] = ()
        # Where one file holds both classes, a function that it replaces would corrupt the reference too.
        functions = before_imports if source.rival and source.rival == source.reference else environment.functions()
        self.disturbance = functools.partial(environment.disturbance, environment.settings(), functions)
        self._package: ModuleType | None = None
        self._reasons = Counter[str]()
        if source.package:
            self._apply(source)
        if source.rival:
            self._replace(source)

    def declined(self) -> str:
        """The runtime's reason, if a call has fallen back since this was last asked."""
        if not self._package:
            return ""
        stats = self._package.stats(self.module)
        new, self._reasons = Counter(stats["reasons"]) - self._reasons, Counter(stats["reasons"])
        return next(iter(new), "" if stats["served"] else "the package does not apply to the recorded module")

    def _apply(self, source: Source) -> None:
        sys.path.insert(0, source.package)
        self._package = importlib.import_module(PACKAGE)
        code = importlib.import_module(f"{PACKAGE}.{source.module}")  # The runtime would hide the line at fault.
        if not callable(getattr(code, "forward", None)):
            raise KernelgroveError("The candidate does not define forward().")
        names = list(self.module.state_dict())
        self._package.apply(self.module)
        self.unguarded = functools.partial(code.forward, self.module)
        if difference := set(names) ^ set(self.module.state_dict()):
            raise KernelgroveError(f"prepare() changed the keys of state_dict(): {sorted(difference)[:5]}.")
        current = self.state.current(also=lambda _: False)
        for name, recorded in self.state.recorded.items():
            if how := change(recorded.contiguous(), unexpanded(current[f"self.{name}"]).cpu()):
                raise KernelgroveError(f"prepare() may change layouts only, but `self.{name}` {how}.")

    def _replace(self, source: Source) -> None:
        reference, rival = _import_once(Path(source.reference)), _import_once(Path(source.rival))
        if not hasattr(rival, "ModelNew"):
            raise BadInput(f"{Path(source.rival).name} {NO_MODEL_NEW}")
        self.module = self.unguarded = build(rival.ModelNew, reference, source.device)
        found = counterparts(self.state.recorded, self.module)
        for name, tensor in found.items():
            unexpanded(tensor).copy_(self.state.recorded[name])
        self.state.use(found)
        self.unmatched = tuple(n for n, of in self.state.natures.items() if n not in found and of.role == "data")


def build(kind: Callable[..., nn.Module], reference: ModuleType, device: str) -> nn.Module:
    """As KernelBench does: both classes from the same seed and arguments, so that they start with the same weights."""
    seed_everything(0)
    arguments: list[Any] = getattr(reference, "get_init_inputs", list)()
    seed_everything(0)
    return kind(*arguments).to(device).eval()
