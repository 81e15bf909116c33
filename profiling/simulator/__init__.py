"""Triton without a GPU: kernels run in Triton's interpreter, and are compiled for real cards."""

from kernelgrove.profiling.simulator.compiler import Launch, compile_for_gpus
from kernelgrove.profiling.simulator.interpreter import interpreting
from kernelgrove.profiling.simulator.memory import MemoryFault

__all__ = ["Launch", "MemoryFault", "compile_for_gpus", "interpreting"]
