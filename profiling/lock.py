"""Exclusive use of a device, across the threads, workers and runs of one user."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelgrove.core.types import Device


@contextmanager
def device_lock(device: Device, *, shared: bool = False) -> Iterator[None]:
    """Work that only has to stay out of timings takes it `shared`. Not re-entrant; freed when its holder dies."""
    # By UUID, because `cuda:0` is another card under another CUDA_VISIBLE_DEVICES.
    file = Path(tempfile.gettempdir(), f"kernelgrove-{os.getuid()}-{device.uuid or device.name}.lock")
    descriptor = os.open(file, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was forked meanwhile would keep it otherwise.
        os.close(descriptor)
