"""The check of each replaced call inside the running model.

The patched model records what each such call leaves behind. The unmodified model then runs in another process. At each
of those calls it works out what is expected, judges the record, and carries on from the recorded values. So both give
every call the same arguments, however quickly the model amplifies a rounding.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from kernelgrove.core.recording import Call, clone
from kernelgrove.core.types import Device, Verdict
from kernelgrove.core.verify.tolerance import widen
from kernelgrove.core.workload import Workload
from kernelgrove.profiling.model.expectation import Expectation, expect, judge, wider_than, with_exact, worst
from kernelgrove.profiling.model.outputs import Named, cases, group_of, held, kept, observe, returned, watch_changes
from kernelgrove.profiling.model.stock import open_workload

_CALLS_A_MODULE, _FEWEST_CALLS = 4, 64
_MOST_BYTES = 4 << 30

Start = Callable[[nn.Module, Call], Callable[[str, Any], Named]]
"""Told of a call before it runs. What it returns gets the call's label and result, and gives what the call left."""


class _Enough(BaseException):
    """Ends the run early. The model's own `except Exception` must not catch it."""


def record_calls(workload: Workload, case: str, paths: Sequence[str], own_loop: bool) -> dict[str, Named]:
    records: dict[str, Named] = {}

    def start(module: nn.Module, call: Call) -> Callable[[str, Any], Named]:
        changes = watch_changes(lambda: held(call, module))

        def end(label: str, result: Any) -> Named:
            records[label] = {name: kept(tensor) for name, tensor in (returned(result) | changes()).items()}
            return records[label]

        return end

    _follow(workload, case, paths, own_loop, start)
    return records


def judge_calls(snapshot: str, device: Device, file: Path, case: str, paths: Sequence[str], own_loop: bool) -> Verdict:
    records, verdicts = load_file(file), []

    def start(module: nn.Module, call: Call) -> Callable[[str, Any], Named]:
        with torch.no_grad():
            expected = _expect(module, call)

        def end(label: str, result: Any) -> Named:
            verdict = judge(actual := group_of(records, label), expected)
            verdicts.append(replace(verdict, reason=f"On {case}, in {label}, {verdict.reason}."))
            if not verdict.accepted:
                raise _Enough
            for name, tensor in (held(call, module) | returned(result)).items():
                if name in actual and 0 not in tensor.stride():
                    tensor.data.copy_(actual[name])
            return actual

        return end

    _follow(open_workload(snapshot, device), case, paths, own_loop, start)
    if not (verdict := worst(verdicts)).accepted:
        return verdict
    return replace(verdict, reason=f"Inside the model, every replaced call on {case} is right ({len(verdicts)}).")


def _expect(module: nn.Module, call: Call) -> Expectation:
    def run(module: nn.Module, call: Call, seed: int) -> Named:
        changes = watch_changes(lambda: held(call, module))
        torch.manual_seed(seed)
        return returned(call.into(module.forward)) | changes()

    def eager(call: Call, seed: int = 0) -> Named:
        return run(*clone((module, call)), seed)

    def exact(call: Call) -> Named:
        return run(*widen((module, call), wider_than((module, call))), 0)

    return with_exact(expect(partial(eager, call)), call, exact, eager)


def _follow(workload: Workload, case: str, paths: Sequence[str], own_loop: bool, start: Start) -> None:
    """Runs one case as far as the limits allow. Both processes stop at the same call, and draw the same numbers."""
    counts, size = dict.fromkeys(paths, 0), 0
    running: list[Callable[[str, Any], Named]] = []

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        running.append(start(module, Call(args, kwargs)))
        torch.manual_seed(0)

    def after(path: str) -> Callable[..., None]:
        def hook(module: nn.Module, args: Any, result: Any) -> None:
            nonlocal size
            counts[path] += 1
            left = running.pop()(f"call {counts[path]} of {path or 'the model'}", result)
            size += sum(tensor.nbytes for tensor in left.values())
            torch.manual_seed(calls := sum(counts.values()))
            if size > _MOST_BYTES or calls >= max(_FEWEST_CALLS, _CALLS_A_MODULE * len(paths)):
                raise _Enough

        return hook

    with ExitStack() as hooks:
        for path in paths:
            module = workload.model.get_submodule(path)
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after(path), prepend=True))
        hooks.enter_context(suppress(_Enough))
        observe(workload, next(one.call for one in cases(workload) if one.name == case), own_loop)
