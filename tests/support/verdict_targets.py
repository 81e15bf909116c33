"""Targets made straight from a module and its calls, with no trace."""

import time
from pathlib import Path

from torch import nn

from kernelgrove.core.guards import describe_guards
from kernelgrove.core.recording import Recording, save
from kernelgrove.core.types import Device, Target

SUPPORT = str(Path(__file__).parent)
CPU = Device("cpu", "a processor", 1e12, 1e13)


class Tagged(nn.Module):
    """Keeps its last result and a count, as tutorial code does for plots."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls, self.last = self.calls + 1, x.tanh()
        return {"value": self.last * self.calls, "rows": len(x)}


class Slow(nn.Module):
    def forward(self, x):
        time.sleep(0.05)
        return x + 1


def target_of(module, calls, file, unseen=(), alike=()):
    """`alike` are the target's other modules."""
    guards = describe_guards([module.eval(), *(other.eval() for other in alike)], calls, unseen)
    save(Recording(module, tuple(calls), tuple(unseen), tuple(guards["indices"])), file)
    return Target("layer", type(module).__name__, ("",), "", "", str(file), guards, 1, 1, 0, 1, 1)
