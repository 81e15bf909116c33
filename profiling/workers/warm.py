"""What the fork server imports ahead of time, so that no evaluation pays for it."""

import numpy.random  # noqa: F401
import triton.experimental.gluon.nvidia.hopper  # noqa: F401  Triton imports it at the first launch.
from triton.runtime.cache import triton_key

from kernelgrove.profiling.sandbox.restrict import devices

if devices():
    triton_key()  # Hashes Triton's own library once; each first compilation would do it otherwise.
