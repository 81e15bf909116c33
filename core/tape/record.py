"""Runs a module's recorded calls under the recorder, and makes one tape of them."""

import dataclasses
import inspect
import operator
import pickle
import random
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from kernelgrove.core.recording import Call, Recording, clone
from kernelgrove.core.runtime._capturable import scripts_as_python
from kernelgrove.core.runtime._collecting import has_foreign
from kernelgrove.core.runtime._facts import BOOKKEEPING
from kernelgrove.core.tape.graph import Scope, Tape, Untapeable, is_tensor, notes, value
from kernelgrove.core.tape.held import all_held, bind_held_tensors, guard_held_tensors, guard_what_objects_held
from kernelgrove.core.tape.pieces import Again, Cuts, cutting
from kernelgrove.core.tape.recorder import Recorder
from kernelgrove.core.tape.sizes import resolve_sizes
from kernelgrove.core.tape.spelling import is_literal
from kernelgrove.core.tape.stand_ins import Spy, map_leaves
from kernelgrove.core.tape.tidy import tidy


def record(recording: Recording) -> Tape:
    """The tape of the first call. The others show which sizes are free. Raises `Untapeable`."""
    first, *others = (*recording.calls, *recording.unseen)
    cuts = Cuts()
    while True:
        with suppress(Again):
            tape = _record_call(recording, first, cuts)
            resolve_sizes(tape, (_record_call(recording, call, cuts) for call in others))
            tidy(tape)
            if any(isinstance(part, nn.MultiheadAttention) for part in recording.module.modules()):
                _follow_eager_layouts(tape, clone(first))
            return tape


def _follow_eager_layouts(tape: Tape, call: Call) -> None:
    """Torch's attention layer has a fused path, which it takes only off the tape, and whose result is contiguous."""
    with call.context(tape.module):
        eager = _opened(tape, call.into(tape.module.forward))
    output = tape.graph.output_node()
    for result, real in zip(tree_leaves(output.args[0]), tree_leaves(eager), strict=False):
        if (
            is_tensor(result)
            and isinstance(real, torch.Tensor)
            and real.is_contiguous() > value(result).is_contiguous()
        ):
            output.replace_input_with(result, dense := tape.add(output, "contiguous", result))
            notes(dense).sizes = notes(result).sizes


def _record_call(recording: Recording, call: Call, cuts: Cuts) -> Tape:
    module = recording.module
    recorder = Recorder(Tape(module, inspect.signature(module.forward), call=call), cuts)
    watched = _bind_call(recorder, call := clone(call))
    with _watching(recorder, recording.indices), cutting(recorder), scripts_as_python():
        before, random_state = all_held(module, watched), _random_state()
        try:
            with call.context(module), recorder:
                is_grad_enabled, result = torch.is_grad_enabled(), watched.into(module.forward)
        except Exception as error:
            raise recorder.refusal or Untapeable(f"it cannot run on the tape: {error}") from error
        if recorder.refusal:
            raise recorder.refusal
        if list(map(id, all_held(module, watched))) != list(map(id, before)):
            raise Untapeable("it changes its own attributes, or a container that it is given")
        if _random_state() != random_state:
            raise Untapeable("it draws random numbers")
        recorder.step("output", "output", (_opened(recorder.tape, result),))
    guard_what_objects_held(recorder.tape)
    guard_held_tensors(recorder.tape, is_grad_enabled)
    return recorder.tape


def _opened(tape: Tape, result: Any) -> Any:
    """The fields of a dataclass or an `OrderedDict`, which the candidate builds again. Any other result stays."""
    if type(result) is OrderedDict:
        tape.result_class = "OrderedDict"
        return dict(result)
    kind, names = type(result), getattr(inspect.unwrap(type(tape.module).forward), "__globals__", {})
    if not dataclasses.is_dataclass(kind) or names.get(kind.__name__) is not kind:
        return result
    fields = [field for field in dataclasses.fields(kind) if field.init]
    given = {f.name: item for f in fields if (item := getattr(result, f.name)) is not None or f.default is not None}
    # `__post_init__` has run on the tape, and will run again.
    if _attributes(kind(**given)) != _attributes(result):
        raise Untapeable(f"its {kind.__name__} holds more than it was given")
    tape.result_class = kind.__name__
    return given


def _attributes(item: Any) -> Any:
    names = [*item.__dataclass_fields__, *getattr(item, "__dict__", ())]
    return map_leaves({name: getattr(item, name) for name in names}, id)


def _bind_call(recorder: Recorder, call: Call) -> Call:
    """Puts the arguments on the tape under the names of their parameters."""
    signature = recorder.tape.signature
    given: dict[Any, Any] = dict(enumerate(call.args)) | call.kwargs
    try:
        places = signature.bind(*range(len(call.args)), **{key: key for key in call.kwargs}).arguments
    except TypeError as error:
        raise Untapeable("a decorator changes its arguments") from error
    for name, place in places.items():
        parameter = recorder.step("placeholder", name)
        if isinstance(place, tuple | dict):  # *args or **kwargs
            for key, slot in enumerate(place) if isinstance(place, tuple) else place.items():
                given[slot] = _bind_item(recorder, parameter, key, given[slot])
        else:
            given[place] = _bind_argument(recorder, parameter, given[place])
    return Call(tuple(given[i] for i in range(len(call.args))), {key: given[key] for key in call.kwargs})


def _bind_item(recorder: Recorder, container: Node, key: Any, item: Any) -> Any:
    return _bind_argument(recorder, recorder.step("call_function", operator.getitem, (container, key)), item)


def _bind_argument(recorder: Recorder, node: Node, real: Any) -> Any:
    notes(node).value = real
    if is_literal(real):
        return real
    if type(real) is dict:
        return {key: _bind_item(recorder, node, key, item) for key, item in real.items()}
    if type(real) in (tuple, list, torch.Size):
        return type(real)(_bind_item(recorder, node, index, item) for index, item in enumerate(real))
    if not isinstance(real, torch.Tensor):
        return Spy(recorder, node)
    if id(real) in recorder.known:  # One tensor under two names: the tape cannot tell which is meant.
        recorder.guard(operator.is_, node, real)
        return real
    return recorder.bind(node, real)


@contextmanager
def _watching(recorder: Recorder, indices: tuple[str, ...]) -> Iterator[None]:
    """Puts the weights and indices on the tape, and follows calls of submodules."""
    root = recorder.tape.module
    with ExitStack() as undo:
        for path, module in root.named_modules(remove_duplicate=False):
            if path and (has_foreign((module._forward_hooks, module._forward_pre_hooks)) or "forward" in vars(module)):
                raise Untapeable(f"`{path}` has hooks")
            for key, item in (module._parameters | module._buffers | vars(module)).items():
                name = f"{path}.{key}".lstrip(".")
                if isinstance(item, torch.Tensor):
                    _bind_argument(recorder, recorder.step("get_attr", name), item)
                elif type(item) in (dict, list, tuple) and key not in BOOKKEEPING:
                    bind_held_tensors(recorder, name, item)
                elif name in indices:
                    undo.callback(vars(module).__setitem__, key, item)
                    vars(module)[key] = recorder.bind(recorder.step("get_attr", name), item)
        for path, module in list(root.named_modules())[1:]:
            undo.enter_context(module.register_forward_pre_hook(partial(_enter, recorder, path), with_kwargs=True))
            undo.enter_context(module.register_forward_hook(partial(_leave, recorder)))
        yield


def _enter(recorder: Recorder, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
    scope = Scope(path, (), {}, touched=True)
    with suppress(Untapeable):
        scope = Scope(path, recorder.nodes(args), recorder.nodes(kwargs))
    recorder.scopes.append(scope)


def _leave(recorder: Recorder, module: nn.Module, args: Any, result: Any) -> None:
    scope = recorder.scopes.pop()
    try:
        scope.result = recorder.nodes(result)
    except Untapeable:
        scope.touched = True


def _random_state() -> list[Any]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return [*(state.numpy().tobytes() for state in states), random.getstate(), pickle.dumps(np.random.get_state())]
