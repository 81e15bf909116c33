"""Builds C++ kernels with the machine's own compiler, and calls them through ctypes.

Sources include no torch headers, so a build takes under a second or two, and one build serves every torch version.
"""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import struct
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ._launch import DTYPES

# Fused multiply-add is the only liberty taken with arithmetic: infinities and NaN behave as IEEE 754 says.
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions", "-fPIC", "-shared")
_CPU_FIELDS = ("vendor_id", "model", "flags", "Features", "CPU implementer", "CPU part")
_DTYPES = {**DTYPES, torch.bool: 3}
_CODES = {int: "q", bool: "q", float: "d", type(None): "?15x"}  # None packs as 16 zero bytes.


def build(launcher_file: str) -> Callable[..., None]:
    """The function `run` of the .cpp file that is named like `launcher_file`.

    `run` gets one struct of 8-byte fields: the thread count, then each argument. A tensor or None fills two fields,
    its address and its dtype. The caller keeps to the order and the types of that struct.
    """
    source = Path(launcher_file).with_suffix(".cpp")
    try:
        run = ctypes.CDLL(str(_compiled(source))).run
    except OSError as error:
        raise ImportError(f"Cannot build {source.name}. It needs a C++ compiler (g++, or CXX): {error}") from error
    run.argtypes, run.restype = [ctypes.c_char_p], ctypes.c_bool

    def call(*arguments: Tensor | float | None) -> None:
        pack, tensors = _layout(tuple(map(type, arguments)))
        fields: list[Any] = [*arguments]
        for position in tensors:
            tensor = fields[position]
            if not tensor.is_cpu:
                raise ValueError(f"{source.name} takes only tensors on the CPU, not on {tensor.device}.")
            fields[position : position + 1] = tensor.data_ptr(), _DTYPES[tensor.dtype]
        if not run(pack(torch.get_num_threads(), *fields)):
            raise MemoryError(f"{source.name} could not allocate its working memory.")

    return call


@functools.cache
def _layout(kinds: tuple[type, ...]) -> tuple[Callable[..., bytes], list[int]]:
    """What packs arguments of these types, and the positions of the tensors among them, last first."""
    codes = ["Qq" if issubclass(kind, Tensor) else _CODES[kind] for kind in kinds]
    return struct.Struct("q" + "".join(codes)).pack, [i for i, code in enumerate(codes) if code == "Qq"][::-1]


def _compiled(source: Path) -> Path:
    compiler, *own_flags = shlex.split(os.environ.get("CXX") or "c++")
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    command = [compiler, native, *_FLAGS, *own_flags]  # A -march in CXX comes later, and so wins.
    texts = [file.read_text() for file in (source, *sorted(source.parent.glob("_*.h")))]
    key = hashlib.sha256(repr((texts, command, _cpu())).encode()).hexdigest()[:24]
    library = _cache() / f"{source.stem}-{key}.so"
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            draft = Path(folder, library.name)
            done = subprocess.run([*command, str(source), "-o", str(draft)], capture_output=True, text=True)
            if done.returncode:
                raise ImportError(f"{compiler} could not build {source.name}:\n{done.stderr[:4000]}")
            draft.replace(library)
    return library


def _cache() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernelgrove-kernels")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise ImportError(f"Other users can write to {folder}, so no code is loaded from it. Set XDG_CACHE_HOME.")
    return folder


@functools.cache
def _cpu() -> list[str]:
    """Machines with different CPUs may share a home folder."""
    first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return [line for line in first_core.splitlines() if line.startswith(_CPU_FIELDS)]
