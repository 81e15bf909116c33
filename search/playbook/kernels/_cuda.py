"""Builds CUDA C++ kernels with NVRTC, and launches them on torch's current stream, so that graphs capture them."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from cuda.core import LaunchConfig, ObjectCode, Program, ProgramOptions, Stream, launch
from cuda.pathfinder import find_nvidia_header_directory
from torch import Tensor

from ._launch import SHAPES_ONLY

Extent = int | tuple[int, ...]
Macros = tuple[tuple[str, str], ...]
_TYPES = {
    torch.float32: "float", torch.float64: "double", torch.float16: "__half", torch.bfloat16: "__nv_bfloat16",
    torch.int32: "int", torch.int64: "long long", torch.bool: "bool",
}  # fmt: skip


def build(launcher_file: str, name: str) -> Callable[..., None]:
    """The `extern "C" __global__` function `name` of the .cu file that is named like `launcher_file`.

    Call it as `kernel(grid, block, *arguments, shared=0, MACRO=value)`. A tensor or None arrives as a pointer, an int
    or a bool as `long long`, and a float as `double`. A macro may be a number or a dtype, and each set compiles once.
    """
    source = Path(launcher_file).with_suffix(".cu")

    @functools.cache
    def load(device: torch.device, macros: Macros) -> Any:
        major, minor = torch.cuda.get_device_capability(device)
        return compiled(source, f"sm_{major}{minor}", macros).get_kernel(name)

    def call(grid: Extent, block: Extent, *arguments: Tensor | float | None, shared: int = 0, **macros: Any) -> None:
        if SHAPES_ONLY.get() or 0 in (grid if isinstance(grid, tuple) else (grid,)):
            return
        devices = {argument.device for argument in arguments if isinstance(argument, Tensor)}
        if len(devices) != 1 or (device := next(iter(devices))).type != "cuda":
            raise ValueError(f"{name} takes tensors on one GPU, not on {sorted(map(str, devices))}.")
        with torch.cuda.device(device):
            stream = Stream.from_handle(torch.cuda.current_stream().cuda_stream)
            config = LaunchConfig(grid=grid, block=block, shmem_size=shared)
            launch(stream, config, load(device, spelled(macros)), *map(_parameter, arguments))

    return call


def spelled(macros: dict[str, Any]) -> Macros:
    return tuple((name, _TYPES.get(item) or str(item + 0)) for name, item in macros.items())  # A bool becomes 0 or 1.


def compiled(source: Path, architecture: str, macros: Macros = ()) -> ObjectCode:
    """Needs no GPU."""
    headers = [str(source.parent), *filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))]
    options = ProgramOptions(
        name=source.name, arch=architecture, std="c++17", include_path=headers, define_macro=list(macros) or None
    )
    return Program(source.read_text("utf-8"), "c++", options).compile("cubin")


def _parameter(argument: Tensor | float | None) -> Any:
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    return ctypes.c_int64(argument.data_ptr() if isinstance(argument, Tensor) else argument or 0)
