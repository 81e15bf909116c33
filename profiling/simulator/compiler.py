"""Compiles launches for real cards, with the same specialisation that a launch on such a card would get."""

import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction, create_function_from_signature

from kernelgrove.core.types import CompiledKernel

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
"""The most shared memory that one block may use, by compute capability."""


@dataclass(frozen=True)
class Launch:
    """What the compiler needs of a launch. It holds no tensor."""

    kernel: JITFunction
    arguments: dict[str, Any]
    specialization: list[Any]
    options: dict[str, Any]

    @staticmethod
    def of(kernel: JITFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Launch":
        backend = make_backend(_target(max(SHARED_BYTES)))
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        arguments, specialization, options = bind(*args, **kwargs)
        return Launch(kernel, {name: _without_tensors(a) for name, a in arguments.items()}, specialization, options)


def compile_for_gpus(launches: Iterable[Launch], capabilities: Iterable[int] = SHARED_BYTES) -> list[CompiledKernel]:
    """Each distinct launch, for each card. Raises what Triton would raise there, for too much shared memory too."""
    distinct = {repr((launch.kernel, launch.specialization, launch.options)): launch for launch in launches}
    return [_compile(launch, capability) for capability in capabilities for launch in distinct.values()]


def _compile(launch: Launch, capability: int) -> CompiledKernel:
    target, kernel = _target(capability), launch.kernel
    options, *source = kernel._pack_args(
        make_backend(target), dict(launch.options), launch.arguments, launch.specialization, launch.options
    )
    binary = triton.compile(ASTSource(kernel, *source), target=target, options=vars(options))
    if binary.metadata.shared > SHARED_BYTES[capability]:
        raise OutOfResources(binary.metadata.shared, SHARED_BYTES[capability], f"shared memory on sm_{capability}")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    figures = {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", usage)}
    return CompiledKernel(kernel.__name__, f"sm_{capability}", figures["REG"], figures["STACK"], binary.metadata.shared)


def _target(capability: int) -> GPUTarget:
    return GPUTarget("cuda", capability, 32)


def _without_tensors(argument: Any) -> Any:
    return None if hasattr(argument, "data_ptr") else argument
