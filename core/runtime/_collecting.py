"""The hooks with which Transformers collects outputs, such as hidden states, from inside a model."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

COLLECTED = "Transformers collects outputs from inside the module"
COLLECTOR = "transformers.utils.output_capturing"


def has_foreign(hooks: Iterable[Mapping[int, Any]]) -> bool:
    """Hooks other than those that Transformers leaves in a model, which do nothing unless their output is collected."""
    return any(_output_of(hook) is None for table in hooks if table for hook in table.values())


def hooked_outputs(modules: Mapping[str, nn.Module]) -> tuple[str, ...]:
    """What Transformers could collect from the submodules, such as `attentions`."""
    hooks = [hook for path, module in modules.items() if path for hook in module._forward_hooks.values()]
    return tuple({*filter(None, map(_output_of, hooks))})


def collected() -> Mapping[str, Any]:
    """The outputs that a Transformers model around this call has been asked for."""
    library = sys.modules.get(COLLECTOR)
    return (library and library._active_collector.get()) or {}


def _output_of(hook: Any) -> str | None:
    is_known = inspect.isfunction(hook) and hook.__module__ == COLLECTOR and "_active_collector" in hook.__globals__
    names = hook.__code__.co_freevars if is_known else ()
    return hook.__closure__[names.index("key")].cell_contents if "key" in names else None
