"""A device that is not the host, on a machine without one: tensors on the meta device, with their values kept aside."""

import contextlib
import weakref
from unittest import mock

import torch
from recorded_graphs import RecordedOperators
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten, META, CPU = torch.ops.aten, torch.device("meta"), torch.device("cpu")
_values = weakref.WeakKeyDictionary()


def _real(tensor):
    if not tensor.is_meta:
        return tensor
    storage = tensor.untyped_storage()
    memory = _values.setdefault(storage, torch.UntypedStorage(storage.nbytes()))
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _away(tensor):
    twin = torch.empty_like(tensor, device=META)
    _real(twin).copy_(tensor)
    return twin


class _Operators(TorchDispatchMode):
    allows_kernels = True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_away = any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves((args, kwargs)))
        if operator.is_view or operator is aten._unsafe_view.default or not (is_away or kwargs.get("device") == META):
            return operator(*args, **kwargs)
        place = kwargs.get("device") or META
        real, keywords = tree_map_only(torch.Tensor, _real, (args, kwargs))
        result = operator(*real, **keywords | ({"device": CPU} if "device" in kwargs else {}))
        if operator._schema.is_mutable:
            return None if result is None else kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, _away, result) if place == META else result


class _Literals(TorchFunctionMode):
    """On the meta device, these never reach an operator."""

    allows_kernels = True

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.tensor and kwargs.get("device") in (META, "meta"):
            return function(*args, **kwargs | {"device": CPU}).to(META)
        return function(*args, **kwargs)


@contextlib.contextmanager
def other_device():
    with _Operators(), _Literals(), mock.patch("torch.cuda.is_current_stream_capturing", return_value=False):
        yield META


class RecordedElsewhere(RecordedOperators):
    """Like a CUDA graph, it repeats nothing that the host did, and a kernel keeps a number that it got from there."""

    DEVICE = "meta"

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if kwargs.get("device") != META and not any(tensor.is_meta for tensor in tensors):
            return operator(*args, **kwargs)
        is_copy = operator in (aten._to_copy.default, aten.copy_.default)
        if kwargs.get("device") == CPU or any(t.is_cpu and t.numel() and (t.ndim or is_copy) for t in tensors):
            raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture")
        args = tree_map_only(torch.Tensor, lambda tensor: tensor.clone() if tensor.is_cpu else tensor, args)
        return super().__torch_dispatch__(operator, types, args, kwargs)
