"""Makes each recorded call once, for a tool that has to start the process itself."""

import json
import sys

import torch

from kernelgrove.core.recording import clone
from kernelgrove.profiling.evaluation.loading import Loaded
from kernelgrove.profiling.evaluation.source import Source

if __name__ == "__main__":
    loaded = Loaded(Source(**json.loads(sys.argv[1])))
    for call in (*loaded.recording.calls, *loaded.recording.unseen):
        clone(call).into(loaded.module)
    torch.cuda.synchronize()
