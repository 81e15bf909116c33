"""Logits that are computed only if something other than cross entropy reads them.

A model's head and its loss are rarely in one `forward`, and the model often returns the logits beside the loss. So the
head returns a stand-in. That follows reshapes, slices of rows and a cast to float32, and takes cross entropy straight
from the head's input. Any other use computes the real logits, with their gradient, and goes on as if they had always
been there.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.utils._pytree import tree_leaves, tree_map_only

from ._loss_training import Kernels, LinearCrossEntropy, Sweep
from ._training import as_autocast, as_matrix, autocast_dtype

_RESHAPES = (Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.contiguous, torch.reshape, torch.flatten)
_PLAIN_FACTS = frozenset({
    "shape", "size", "ndim", "dim", "numel", "__len__", "dtype", "device", "layout", "is_cuda", "is_cpu", "is_meta",
    "is_floating_point", "is_complex", "is_sparse", "is_nested", "requires_grad", "grad_fn", "is_leaf", "__hash__",
})  # fmt: skip
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)
_CHANGED = "The logits were first read after the head's input or weights had changed in place."
_SUMMING = 1e-5  # Of the largest logit. A copy of the weight may be summed in another order.
_heads: set["weakref.ref[_Head]"] = set()


class _Head:
    """One call of the linear layer, and the stand-ins that descend from it."""

    def __init__(self, operands: list[Any], kernels: Kernels) -> None:
        self.operands, self.kernels = operands, kernels
        self._versions = [None if tensor is None else tensor._version for tensor in operands]
        self._values = operands
        self._witness = self._mean_logits()
        self.forms: weakref.WeakSet[_Form] = weakref.WeakSet()
        self.is_real = self.is_fused = False

    def is_unread(self) -> bool:
        """Whether the operands still stand for the logits."""
        return not self.is_real and self._values is self.operands

    def is_unchanged(self) -> Tensor:
        """Whether the operands give the logits that they gave, up to rounding. Raises if torch knows of a write."""
        if any(
            t is not None and t._version != version for t, version in zip(self._values, self._versions, strict=True)
        ):
            raise RuntimeError(_CHANGED)
        now, then = self._mean_logits(), self._witness
        noise = _SUMMING * then.nan_to_num(0, 0, 0).abs().max() + 2 * torch.finfo(then.dtype).eps * then.abs()
        return ~((now - then).abs() > noise).any() & (now.isfinite() == then.isfinite()).all()

    def _mean_logits(self) -> Tensor:
        """One row that every operand enters, since a write through `.data` changes no version."""
        x, weight, bias = self._values
        with torch.no_grad(), torch._C._DisableAutocast():
            return F.linear(as_matrix(x).mean(0).nan_to_num(1, 1, 1), weight, bias)

    def keep_values(self) -> None:
        """An optimizer is about to change the weights, and somebody still holds logits that are owed the old ones."""
        if self.is_unread():
            self._values = [None if tensor is None else tensor.detach().clone() for tensor in self.operands]
            self._versions = [0] * 3

    def logits(self) -> Tensor:
        is_unchanged = self.is_unchanged()
        is_captured = is_unchanged.is_cuda and torch.cuda.is_current_stream_capturing()  # The host cannot read it then.
        if not (is_captured or is_unchanged):
            raise RuntimeError(_CHANGED)
        return F.linear(
            *[t if t is kept else _Valued.apply(t, kept) for t, kept in zip(self.operands, self._values, strict=True)]
        )


class _Form:
    """The logits, or a tensor that was made from another form by `step`."""

    def __init__(self, head: _Head, rows: Tensor, like: Tensor, step: Callable[[], Tensor]) -> None:
        self.head, self.rows, self.like, self._step = head, rows, like, step
        self._real: Tensor | None = None
        head.forms.add(self)

    def real(self) -> Tensor:
        if self._real is None:
            with torch.inference_mode(False), torch.enable_grad(), torch.autocast(self.rows.device.type, enabled=False):
                self._real = self._step()
            if not self.head.is_real:
                self.head.is_real = True
                for form in list(self.head.forms):  # A copy must not see what is now written into its original.
                    form.real()
        return self._real

    def then(self, function: Callable[..., Any], args: Any, kwargs: Any) -> "_Form | None":
        """The form after a function that leaves each row of logits as it is."""
        is_slice = function is Tensor.__getitem__ and all(
            part is ...
            or (type(part) is slice and not isinstance(part.start, Tensor) and not isinstance(part.stop, Tensor))
            for part in (args[0] if type(args[0]) is tuple else args)
        )
        if not (is_slice or function is Tensor.float or function in _RESHAPES):
            return None
        like, width = function(self.like, *args, **kwargs), self.rows.shape[-1]
        if like.shape[-1:] != self.like.shape[-1:] or (like.dtype != self.like.dtype and function is not Tensor.float):
            return None
        if like is self.like:
            return self
        rows = self.rows[args[0]] if is_slice else self.rows.reshape(*like.shape[:-1], width)
        if rows.shape[-1] != width:
            return None
        return _Form(self.head, rows, like, lambda: function(self.real(), *args, **kwargs))

    def loss(self, given: dict[str, Any]) -> Tensor | None:
        """Cross entropy with these arguments, if it is of the plain kind."""
        targets, reduction, head = given["target"], given.get("reduction", "mean"), self.head
        extras = [given.get(name) for name in ("weight", "size_average", "reduce")]
        if any(extra is not None for extra in extras) or given.get("label_smoothing") or type(targets) is not Tensor:
            return None
        fits = (targets.dtype, targets.device, targets.shape) == (torch.int64, self.rows.device, self.rows.shape[:1])
        if not fits or self.rows.ndim != 2 or not self.like.numel() or reduction not in ("mean", "sum", "none"):
            return None
        validity = torch.where(head.is_unchanged(), 1.0, torch.nan)  # To raise, the host would wait for the device.
        sweep = Sweep(head.kernels, given.get("ignore_index", -100), reduction)
        tensors = self.rows, *head.operands[1:], targets.contiguous()
        loss = LinearCrossEntropy.apply(*tensors, sweep, torch.is_grad_enabled()) * validity
        head.is_fused = True
        return loss if autocast_dtype(loss) else loss.to(self.like.dtype)


class Logits(Tensor):
    form: _Form

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in _PLAIN_FACTS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and type(args[0]) is cls and (head := (form := args[0].form).head).is_unread():
            if function is F.cross_entropy:
                if (loss := form.loss(_CROSS_ENTROPY.bind(*args, **kwargs).arguments)) is not None:
                    return loss
            elif torch.is_grad_enabled() and (after := form.then(function, args[1:], kwargs)):
                return args[0] if after is form else _StandIn.apply(after, *head.operands)
        asked = args[:1] if name in ("retain_grad", "register_hook") else ()
        asked = tree_leaves(args[1:2]) if function is torch.autograd.grad else asked
        if any(type(tensor) is cls and tensor.form.head.is_fused for tensor in asked):
            raise RuntimeError("The loss's gradient bypasses these logits. Ask for theirs before the loss is taken.")
        args, kwargs = tree_map_only(cls, lambda logits: logits.form.real(), (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For callers that go around `__torch_function__`. Autograd has been dealt with by now."""
        args, kwargs = tree_map_only(cls, lambda logits: logits.form.real().detach(), (args, kwargs or {}))
        return function(*args, **kwargs)


class _StandIn(Function):
    """Gives the stand-in a place in the graph, for autograd functions and C++ code that take it as it is."""

    @staticmethod
    def forward(ctx: Any, form: _Form, *operands: Any) -> Tensor:
        ctx.form, like = form, form.like
        ctx.set_materialize_grads(False)
        logits = Tensor._make_wrapper_subclass(
            Logits, like.shape, like.stride(), dtype=like.dtype, device=form.rows.device
        )
        logits.form = form
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 4
        operands = list(zip(ctx.form.head.operands, ctx.needs_input_grad[1:], strict=True))
        wanted = [tensor for tensor, is_needed in operands if is_needed]
        found = iter(torch.autograd.grad(ctx.form.real(), wanted, gradient, retain_graph=True))
        return None, *(next(found) if is_needed else None for _, is_needed in operands)


class _Valued(Function):
    """A tensor's earlier values, whose gradient goes to that tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def deferred(x: Tensor, weight: Tensor, bias: Tensor | None, kernels: Kernels) -> Tensor:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():  # The compiler fuses the loss in its own way.
        return F.linear(x, weight, bias)
    # Views of their own keep the hooks of the parameters out of `_StandIn.backward`, and share their versions.
    operands: list[Any] = [None if tensor is None else tensor[...] for tensor in as_autocast(x, weight, bias)]
    _heads.add(weakref.ref(head := _Head(operands, kernels), _heads.discard))
    own, address = weakref.ref(head), weight.data_ptr()

    def on_backward(_: Tensor) -> None:
        """The step will also change the weight under earlier calls that get no backward, such as an old policy's."""
        for held in list(_heads):
            if (alive := held()) is not None and (alive is own() or alive.operands[1].data_ptr() == address):
                alive.keep_values()

    for tensor in (x, *operands):  # The input too, since the loss may come from another head.
        if tensor is not None and tensor.grad_fn:
            tensor.register_hook(on_backward)
    like = torch.empty((*x.shape[:-1], len(weight)), dtype=operands[0].dtype, device="meta")
    return _StandIn.apply(_Form(head, operands[0], like, head.logits), *operands)
