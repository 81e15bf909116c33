"""Puts an unmodified model into one of PyTorch's own modes, as a user who knows them would."""

import copy
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch

from kernelgrove.core import recording
from kernelgrove.core.recording import clone
from kernelgrove.core.runtime._conditions import is_capturing
from kernelgrove.core.types import Device
from kernelgrove.core.verify.forcing import generators
from kernelgrove.core.workload import Workload
from kernelgrove.profiling.lock import device_lock
from kernelgrove.profiling.observe import watch


def open_workload(snapshot: str, device: Device) -> Workload:
    if device.is_gpu:
        torch.cuda.set_device(device.name)
    workload: Workload = recording.load(snapshot)
    return workload


def compile_stock(workload: Workload, mode: str) -> None:
    """`torch.compile(model)` alone would leave `generate`, or any method but `forward`, running eagerly."""
    if workload.run and _compile_generation(workload, mode):
        return
    for path in _entries(workload):
        module = workload.model.get_submodule(path)
        module.forward = torch.compile(module.forward, mode=mode)


class Replay:
    """A bare CUDA graph: unlike an exported one, it copies no input in and no result out."""

    def __init__(self, step: Callable[[], Any]) -> None:
        self._step = step  # It owns the inputs, whose memory the graph reads.
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(self._graph, stream=stream):
            self._result = step()

    def __call__(self) -> Any:
        self._graph.replay()
        return self._result


@contextmanager
def locked_unless_compiling(device: Device) -> Iterator[None]:
    """Holds a GPU's lock whenever kernels may run, so that others can time theirs during a long compilation."""
    from torch._dynamo.callback import CallbackTrigger, callback_handler
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    lock, is_held = ExitStack(), False

    def hold(wanted: bool) -> None:
        nonlocal is_held
        if wanted and not is_held:
            lock.enter_context(device_lock(device))
        elif is_held and not wanted:
            torch.cuda.synchronize()
            lock.close()
        is_held = wanted

    def holding(wanted: bool, owner: Any, name: str) -> AbstractContextManager[Any]:
        method = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            before = is_held
            hold(wanted)
            try:
                return method(*args, **kwargs)
            finally:
                hold(before)

        return mock.patch.object(owner, name, call)

    def begin(event: Any) -> None:
        if event.callback_trigger in (CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD) and not is_capturing():
            hold(False)

    with lock, ExitStack() as undo:
        undo.callback(callback_handler.remove_start_callback, callback_handler.register_start_callback(begin))
        undo.callback(
            callback_handler.remove_end_callback, callback_handler.register_end_callback(lambda _: hold(True))
        )
        undo.enter_context(holding(True, benchmarker, "benchmark_gpu"))
        # With max-autotune, each kernel's first launch compiles its variants one after another: minutes, for a model.
        undo.enter_context(holding(False, CachingAutotuner, "coordinate_descent_tuning"))
        hold(True)
        yield


def _compile_generation(workload: Workload, mode: str) -> bool:
    """Transformers' own way, over a static cache. It changes nothing if the workload's calls do not go that way."""
    able = [module for module in generators(workload.model) if getattr(module, "_can_compile_fullgraph", False)]
    if not able:
        return False
    compiled = importlib.import_module("transformers").CompileConfig(mode=mode)
    compiled._compile_all_devices = True
    originals = [module.generation_config for module in able]
    for module in able:
        module.generation_config = copy.deepcopy(module.generation_config)
        module.generation_config.update(cache_implementation="static", compile_config=compiled)
    with suppress(ValueError):  # The workload brings a cache of its own.
        workload(clone(workload.calls[0]))
        if any("_compiled_call" in vars(module) for module in able):
            return True
    for module, original in zip(able, originals, strict=True):
        module.generation_config = original
    return False


def _entries(workload: Workload) -> list[str]:
    """The outermost modules that `run` calls."""
    if workload.run is None:
        return [""]
    found: list[str] = []
    running: list[str] = []

    def enter(path: str, _: object) -> None:
        found.extend([] if running else [path])
        running.append(path)

    watch(workload, workload.calls[0], enter, running.remove)
    return list(dict.fromkeys(["", *found]))  # The model's own too, in case `run` calls `forward` by name.
