"""The worker that runs a candidate, or the baseline beside it. It never holds an expected value or a verdict."""

import contextlib
import gc
from collections.abc import Sequence
from pathlib import Path

import torch
from triton.runtime.jit import JITFunction

from kernelgrove.core.types import CompiledKernel
from kernelgrove.core.verify.judge import DRAWN
from kernelgrove.core.verify.trials import Trial
from kernelgrove.profiling.evaluation.blocks import Blocks
from kernelgrove.profiling.evaluation.runner import Runner
from kernelgrove.profiling.evaluation.source import Conduct, Expected, Resources, Source
from kernelgrove.profiling.simulator import Launch, MemoryFault, compile_for_gpus, interpreting
from kernelgrove.profiling.timer import Sample
from kernelgrove.profiling.workers.blame import describe


class Subject:
    def __init__(self, source: Source) -> None:
        self._simulation = contextlib.ExitStack()
        self._launches = [] if source.device.startswith("cuda") else self._simulation.enter_context(interpreting())
        self._recorded_launches: list[Launch] = []
        self._runner = Runner(source)

    def run(self, trial: Trial, expected: Expected, file: Path) -> Conduct:
        runner = self._runner
        try:
            seen = runner.observe(trial, expected.names)
            draws = runner.draw(trial, expected.names, expected.random)
        except MemoryFault as fault:
            return Conduct(fault=describe(fault).removeprefix("MemoryFault: "))
        seen.tensors.update({DRAWN + name: each for name, each in draws.items()})
        seen.save(file)
        self._recorded_launches = self._recorded_launches or list(self._launches)
        return Conduct(runner.loaded.declined(), "", bool(self._launches), runner.loaded.unmatched)

    def resources(self) -> Resources:
        if not self._runner.is_gpu:
            self._simulation.close()
            return Resources(compiled=tuple(compile_for_gpus(self._recorded_launches)))
        call = self._runner.stage(Trial())
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call.into(self._runner.loaded.module)
        torch.cuda.synchronize()
        return Resources(torch.cuda.max_memory_allocated() - before, _compiled_on_gpu())

    def arrange(self, call: int, count: int, rotate_weights: bool, is_stateful: bool) -> None:
        self._blocks = Blocks(self._runner, call, count, rotate_weights, is_stateful)

    def stage(self, trials: Sequence[Trial], watched: int | None, expected: Expected) -> None:
        self._blocks.stage(trials, watched, expected.names)

    def time(self, on_device: bool) -> Sample:
        return self._blocks.time_on_device() if on_device else self._blocks.time()

    def save_timed(self, expected: Expected, file: Path) -> None:
        self._blocks.observe(expected.names).save(file)


def _compiled_on_gpu() -> tuple[CompiledKernel, ...]:
    """The Triton kernels that this process has launched."""
    functions = [found for found in gc.get_objects() if type(found) is JITFunction]
    caches = [cache for function in functions for cache, *_ in function.device_caches.values()]
    return tuple(
        CompiledKernel(k.name, f"sm_{k.metadata.target.arch}", k.n_regs, 4 * k.n_spills, k.metadata.shared)
        for cache in caches
        for k in cache.values()
        if hasattr(k, "n_regs")
    )
