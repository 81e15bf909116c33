"""What a device can do, measured, and the least time that a call could take on it."""

import platform
import re
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from kernelgrove.core.recording import Recording, clone, tensors
from kernelgrove.core.types import Device
from kernelgrove.profiling.clock import clock

_GATHERS = ("embedding", "index", "select", "slice", "gather", "grouped")


def measure_device(name: str, dtype: torch.dtype) -> Device:
    is_gpu = name.startswith("cuda")
    # On a CPU, a layer's tensors mostly lie in the last cache, so that is the memory to measure.
    source = torch.ones((1 << 28 if is_gpu else 1 << 20,), device=name)
    copy = torch.empty_like(source)
    bandwidth = 2 * source.nbytes / _best_seconds(lambda: copy.copy_(source), name)
    side = 4096 if is_gpu else 512
    matrix = torch.randn(side, side, device=name).to(dtype)
    if not is_gpu and dtype != torch.float32 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        matrix = matrix.float()  # torch's own half-precision product is far from what this processor can do.
    flops = 2 * side**3 / _best_seconds(lambda: matrix @ matrix, name)
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if not is_gpu:
        return Device(name, f"{_processor()}, {torch.get_num_threads()} threads", bandwidth, flops, versions=versions)
    card = torch.cuda.get_device_properties(name)
    versions |= {"cuda": str(torch.version.cuda), "triton": metadata.version("triton")}
    return Device(name, card.name, bandwidth, flops, f"sm_{card.major}{card.minor}", f"GPU-{card.uuid}", versions)


def floor_ms(recording: Recording, device: Device) -> float:
    """The longer of the time for its products and the time to move its arguments, weights and results once."""
    call = clone(recording.calls[0])
    arguments = [item for item in (*call.args, *call.kwargs.values()) if isinstance(item, torch.Tensor | tuple | list)]
    with torch.no_grad(), _Work() as work:
        result = call.into(recording.module)
    weights = [weight for weight in recording.module.parameters() if weight.data_ptr() not in work.gathered]
    moved = {
        t.data_ptr(): min(t.nbytes, t.untyped_storage().nbytes()) for _, t in tensors((arguments, weights, result))
    }
    return 1e3 * max(work.flops / device.flops_per_second, sum(moved.values()) / device.bytes_per_second)


class _Work(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops = 0.0
        self.gathered: set[int] = set()
        """Tensors of which only a part may be read, such as embeddings and experts."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if "scaled_dot_product" in name:  # Here and for `bmm`, half: a causal mask lets attention skip as much.
            self.flops += 2 * args[0].numel() * args[1].shape[-2]
        elif count := flop_registry.get(func.overloadpacket):
            self.flops += count(*args, **(kwargs or {}), out_val=result) / (2 if name == "bmm" else 1)
        elif any(word in name for word in _GATHERS):
            self.gathered |= {tensor.data_ptr() for _, tensor in tensors(args)}
        return result


def _best_seconds(step: Callable[[], object], device: str) -> float:
    return min(clock(step, device).wall_ms for _ in range(12)) / 1e3


def _processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()
