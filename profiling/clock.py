"""Takes one sample for the timer, inside a worker."""

import ctypes
import gc
from collections.abc import Callable
from time import perf_counter

import torch

from kernelgrove.profiling.timer import Sample

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def steady_heap() -> None:
    """Makes this process keep the memory that it frees. Call it in each process that is timed against another.

    By default that depends on the heap's history, and the page faults can triple one side's time on a CPU.
    """
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def clock(step: Callable[[], object], device: str, calls: int = 1) -> Sample:
    """Times `step`, which makes `calls` calls. On a GPU the device time runs from its first kernel to its last."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        if not device.startswith("cuda"):
            start = perf_counter()
            step()
            return Sample(1e3 * (perf_counter() - start) / calls)
        with torch.cuda.device(device):
            first, last = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda.synchronize()
            start = perf_counter()
            first.record()
            step()
            last.record()
            torch.cuda.synchronize()
            return Sample(1e3 * (perf_counter() - start) / calls, first.elapsed_time(last) / calls)
    finally:
        if collecting:
            gc.enable()
