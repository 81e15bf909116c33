"""The program that ncu runs: `replay RECORDING FOLDER [SEARCH_PATH...]` makes one warm call inside a profiled range."""

import importlib
import sys
from contextlib import nullcontext
from pathlib import Path

import torch

from kernelgrove.core.recording import Recording, clone, load
from kernelgrove.profiling.nsight.ncu import PACKAGE
from kernelgrove.profiling.workers.blame import describe


@torch.no_grad()
def replay(file: str, folder: str, *search_path: str) -> None:
    sys.path[:0] = [folder, *search_path]
    recording: Recording = load(file)
    package = importlib.import_module(PACKAGE) if Path(folder, PACKAGE).exists() else None
    if package:
        package.apply(recording.module)
    warm_up, profiled = clone(recording.calls[0]), clone(recording.calls[0])
    warm_up.into(recording.module)
    if package and not package.stats(recording.module)["served"]:
        raise RuntimeError("The candidate did not serve the call, so the counters would be the original's.")
    with torch.cuda.profiler.profile() if torch.cuda.is_initialized() else nullcontext():
        profiled.into(recording.module)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


if __name__ == "__main__":
    try:
        replay(*sys.argv[1:])
    except Exception as error:
        sys.exit(f"==ERROR== {describe(error)}")
