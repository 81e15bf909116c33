"""What rules out a kernel or a graph, whatever the arguments: gradients, autocast, tracing, modes and hooks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch._C import (
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _detect_infra_mode, _get_current_dispatch_mode_stack, is_in_torch_dispatch_mode

from ._collecting import has_foreign
from ._values import tensors_in

NEEDS_GRADIENT = "a gradient may be needed: call the model under torch.no_grad() or torch.inference_mode()"
TRACED = "the call is being traced or transformed"
_TRACERS = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FUNCTIONAL)


def unfit_context(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool = False) -> str | None:
    """With `trains`, gradients and autocast are left to `other_step`."""
    if is_grad_enabled() and not trains:
        for tensor in (*module.parameters(), *module.buffers(), *tensors_in((args, kwargs))):
            if tensor.requires_grad:
                return NEEDS_GRADIENT
    if _is_any_autocast_enabled() and not trains:
        return "autocast is on"
    if _global_forward_hooks or _global_forward_pre_hooks:
        return "a forward hook is registered for all modules"
    if is_traced():
        return TRACED
    return None if is_dynamo_compiling() else _other_mode()


def _other_mode() -> str | None:
    """A mode may change or count operators, and would miss those that a kernel or a graph stands for."""
    if _len_torch_function_stack() or _len_torch_dispatch_stack():
        for mode in (*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()):
            if not isinstance(mode, DeviceContext) and not getattr(mode, "allows_kernels", False):
                return f"the mode {type(mode).__name__} is on"
    return None


def is_traced() -> bool:
    """Other than by `torch.compile`. A tracer such as `make_fx` would record no kernel, only its empty result."""
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0 or _get_tracing_state():
        return True
    return not is_dynamo_compiling() and is_in_torch_dispatch_mode() and any(map(_detect_infra_mode, _TRACERS))


def other_step(verified: Mapping[str, Any], module: nn.Module, args: Any, kwargs: Any) -> str | None:
    """How a call differs from the training step that was verified, if it does."""
    if (state := autocast_state()) != verified["autocast"]:
        return f"autocast is {state or 'off'}, and was verified as {verified['autocast'] or 'off'}"
    if (wanted := wanted_gradients(module, args, kwargs)) != list(verified["wanted"]):
        odd = [name for name in (*wanted, *verified["wanted"]) if (name in wanted) != (name in verified["wanted"])]
        return f"whether {(odd or wanted)[0]} needs a gradient is not as it was verified"
    hooked = [part for part in module.modules() if part._backward_hooks or part._backward_pre_hooks]
    if _global_backward_hooks or _global_backward_pre_hooks or any(part is not module for part in hooked):
        return "a submodule has a backward hook"
    return None


def autocast_state() -> str:
    for kind in ("cuda", "cpu"):
        if torch.is_autocast_enabled(kind):
            return f"{kind}:{str(torch.get_autocast_dtype(kind)).removeprefix('torch.')}"
    return ""


def wanted_gradients(module: nn.Module, args: Any, kwargs: Any) -> list[str]:
    named = operands(module, args, kwargs) if is_grad_enabled() else {}
    return [name for name, tensor in named.items() if tensor.requires_grad]


def operands(module: nn.Module, args: Any, kwargs: Any) -> dict[str, torch.Tensor]:
    """A call's tensors and its module's, by name. What an object such as a cache holds is not among them."""
    found = _named("args", args)
    for name in sorted(kwargs):
        found += _named(name, kwargs[name])
    return dict([*found, *module.named_parameters("self"), *module.named_buffers("self")])


def _named(name: str, value: Any) -> list[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        return [(name, value)]
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, tuple | list) else ()
    return [pair for key, item in items for pair in _named(f"{name}[{key}]", item)]


def obstacle(modules: Mapping[str, nn.Module], allowed: tuple[type, ...] = ()) -> str | None:
    """Code that the user has put among the submodules, which would be skipped. The root's own hooks still run."""
    for path, module in modules.items():
        if path and has_foreign((module._forward_hooks, module._forward_pre_hooks)):
            return f"{path} has a forward hook"
        if path and is_replaced(module, forward := vars(module).get("forward")) and not isinstance(forward, allowed):
            return f"{path}.forward was replaced"
    return None


def is_replaced(module: nn.Module, forward: Any) -> bool:
    """Libraries that take their wrapper off again leave the class's own method behind on the instance."""
    if forward is None:
        return False
    is_own = getattr(forward, "__self__", None) is module
    return not (is_own and getattr(forward, "__func__", None) is type(module).forward)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
