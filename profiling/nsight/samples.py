"""Real counters that ship with the package, for machines that cannot take their own."""

from functools import cache

from kernelgrove.assets import ASSETS
from kernelgrove.profiling.nsight.diagnosis import from_nsight
from kernelgrove.profiling.nsight.profile import Profile

SAMPLES = ASSETS / "recordings"


@cache
def sample_profile() -> Profile:
    """Five Triton kernels, each written to have one common bottleneck, under Nsight Compute 2025.3 on an H100."""
    raw, source = SAMPLES / "five_kernels.raw.csv", SAMPLES / "uncoalesced.source.csv"
    profile = from_nsight(raw.read_text(), source.read_text())
    assert profile is not None
    return profile
