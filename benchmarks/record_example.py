"""Records the example run that the workbench ships with. It needs a GPU, and Nsight Compute with its counters."""

import argparse

from kernelgrove.core.errors import KernelgroveError
from kernelgrove.core.types import Settings
from kernelgrove.profiling.toolkit import find_program
from kernelgrove.search.example import EXAMPLE, record

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="demo")
    parser.add_argument("--minutes", type=float, default=3)
    given = parser.parse_args()
    if not find_program("ncu"):
        raise SystemExit("The example needs Nsight Compute's ncu, which is not on PATH.")
    try:
        run = record(Settings(given.workload, device="cuda", minutes=given.minutes))
    except KernelgroveError as error:
        raise SystemExit(str(error)) from None
    print(f"Recorded {run.candidates} candidates on {run.device and run.device.label} in {EXAMPLE}.")
