"""What rules out a kernel or a graph, whatever the arguments: gradients, autocast, tracing and hooks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _is_any_autocast_enabled, is_grad_enabled
from torch.autograd import forward_ad
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from ._values import tensors_in

NEEDS_GRADIENT = "a gradient may be needed: call the model under torch.no_grad() or torch.inference_mode()"


def unfit_context(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if is_grad_enabled():
        for tensor in (*module.parameters(), *module.buffers(), *tensors_in((args, kwargs))):
            if tensor.requires_grad:
                return NEEDS_GRADIENT
    if _is_any_autocast_enabled():
        return "autocast is on"
    if _global_forward_hooks or _global_forward_pre_hooks:
        return "a forward hook is registered for all modules"
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0 or _get_tracing_state():
        return "the call is being traced or transformed"
    return None


def obstacle(modules: Mapping[str, nn.Module], allowed: tuple[type, ...] = ()) -> str | None:
    """Code that the user has put among the submodules, which would be skipped. The root's own hooks still run."""
    for path, module in modules.items():
        if path and (module._forward_hooks or module._forward_pre_hooks):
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
