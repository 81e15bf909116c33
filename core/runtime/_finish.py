"""The `forward` that stands on the model itself, where the whole call is compiled or replayed as a graph."""

import functools
import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ._capturable import capturable
from ._collecting import COLLECTED, collected, has_foreign
from ._conditions import is_capturing, unfit_context
from ._patch import Patch
from ._runtime import stand_ins
from ._stand_in import StandIn
from ._tally import Tally
from ._target import Forward
from ._values import holds_objects

_LARGE_PART = 8
"""In modules. A smaller one takes no longer to launch than to replay."""


class WholeCall(StandIn):
    """The three helpers are passed in, so that a package holds only those that it uses."""

    def __init__(
        self,
        module: nn.Module,
        tally: Tally,
        compiler: Callable[[Forward], Forward] | None = None,
        generation: Any = None,
        graphs: Any = None,
        trains: bool = False,
    ) -> None:
        super().__init__(module, tally)
        self._compiler, self._graphs_type, self._trains = compiler, graphs, trains
        self._has_parts = self._is_part = False
        """Where a call cannot be captured, as when it reads a tensor's values, each large part gets graphs instead."""
        self._generate = generation(self) if generation and generation.suits(module) else None
        if self._generate is not None:
            vars(module)["generate"] = self._generate

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in vars(WholeCall)}

    @cached_property
    def compiled(self) -> Forward | None:
        return self._compiler(self.original) if self._compiler else None

    @cached_property
    def _graphs(self) -> Any:
        return self._graphs_type(self.module, self.tally, self._step) if self._graphs_type else None

    @cached_property
    def _parts(self) -> "_Parts":
        return _Parts(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (self._is_part and self.tally.rehearsal is not None):
            return self.original(*args, **kwargs)
        reason = COLLECTED if collected() else unfit_context(self.module, args, kwargs, self._trains)
        reason = "it is inside another CUDA graph" if is_capturing() else reason
        if reason:
            self.tally.whole_calls[reason] += 1
            return self.original(*args, **kwargs)
        if self._graphs is not None:
            return self._run_graphs(args, kwargs)
        reason = self._not_compiled(args, kwargs)
        self.tally.whole_calls[reason or "compiled"] += 1
        return self.original(*args, **kwargs) if reason else self._run_compiled(args, kwargs)

    def _run_graphs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graphs = self._graphs
        result = self._generate.run(graphs, args, kwargs) if self._generate else graphs.run(args, kwargs)
        if graphs.has_failed and not self._has_parts and self._compiler is None and self.previous is None:
            self._has_parts = True
            for part in _large_parts(self.module):
                vars(part)["forward"] = whole = WholeCall(part, self.tally, graphs=self._graphs_type)
                whole._is_part = True
        return result

    def _step(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.compiled is not None and not self._not_compiled(args, kwargs):
            return self._run_compiled(args, kwargs)
        if self.tally.rehearsal is None:
            return self.original(*args, **kwargs)
        # A replay on the wrong side of a stranger's `if` might index out of bounds before its proof is read.
        with capturable(self.tally, branches=self._generate is not None):
            return self.original(*args, **kwargs)

    def _not_compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if self._generate is not None and holds_objects((args, kwargs)):
            return "its cache may grow, which would compile it again and again"
        return self.obstacle()

    def _run_compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.compiled is not None
        result = self.compiled(*args, **kwargs)
        self.settle()
        return result

    def obstacle(self) -> str | None:
        """Brings the patches up to date for compiled code, and finds what torch.compile's own guards overlook."""
        if self._parts.children != self._parts.children_before:
            self.refresh()
        for patch in self._parts.patches:
            patch.review()
        return "a submodule has a forward hook" if has_foreign(self._parts.hooks) else None

    def settle(self) -> None:
        for patch in self._parts.patches:
            patch.settle()

    def refresh(self) -> None:
        vars(self).pop("_parts", None)  # Made only for compiled code, since it keeps replaced modules alive.

    def remove(self) -> None:
        super().remove()
        vars(self).pop("_graphs", None)

    def take_off(self, attributes: dict[str, Any]) -> None:
        super().take_off(attributes)
        if self._generate is not None and attributes.get("generate") is self._generate:
            del attributes["generate"]


class Generate:
    """Stands as `generate` on a Transformers model for as long as `whole` stands as its `forward`."""

    def __init__(self, whole: WholeCall) -> None:
        self._whole = whole

    @staticmethod
    def suits(model: nn.Module) -> bool:
        """By this flag, a model says that it works over a cache of fixed size."""
        can_compile = hasattr(model, "get_compiled_call") and getattr(model, "_can_compile_fullgraph", False)
        return bool(can_compile) and hasattr(type(model), "generate") and "generate" not in vars(model)

    @property
    def _original(self) -> Any:
        model: Any = self._whole.module
        return functools.partial(type(model).generate, model)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original)

    def __getstate__(self) -> WholeCall:
        return self._whole

    def __setstate__(self, whole: WholeCall) -> None:
        """A copy of the model starts afresh."""
        type(self).__init__(self, whole)


def _large_parts(model: nn.Module) -> list[nn.Module]:
    """Not the items of a list, since a graph for each layer would keep each layer's memory."""
    large = [part for part in model.children() if len(list(part.modules())) >= _LARGE_PART]
    called = [part for part in large if getattr(type(part), "forward", None) not in (None, nn.Module.forward)]
    return [part for part in called if isinstance(vars(part).get("forward"), Patch | None)]


class _Parts:
    def __init__(self, model: nn.Module) -> None:
        root, *others = model.modules()
        self.children = [module._modules for module in (root, *others)]
        self.children_before = [dict(children) for children in self.children]
        self.hooks = [hooks for module in others for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        self.patches = [stand_in for stand_in in stand_ins(model) if isinstance(stand_in, Patch)]
