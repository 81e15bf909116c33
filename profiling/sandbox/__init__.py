"""Confinement for code from a model, an agent or a file given to `check`."""

from kernelgrove.profiling.sandbox.levels import Confinement, confinement, wrap
from kernelgrove.profiling.sandbox.view import environment

__all__ = ["Confinement", "confinement", "environment", "wrap"]
