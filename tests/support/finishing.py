"""A traced run of a model that sleeps, so that which plan is faster never depends on the machine."""

import time
from contextlib import closing

import samples
import torch
from torch import nn

from kernelgrove.core import recording
from kernelgrove.core.candidate import Candidate
from kernelgrove.core.guards import describe_guards
from kernelgrove.core.recording import Call
from kernelgrove.core.types import Evaluation, Measurement, Settings, Snapshot, Trace
from kernelgrove.core.workload import Workload
from kernelgrove.search.baselines import Baselines
from kernelgrove.search.finish import finish

RIGHT = "def forward(self, x):\n    return self.linear(x).relu()\n"
WRONG = "def forward(self, x):\n    return self.linear(x)\n"
SLOW = "import time\n\ndef forward(self, x):\n    time.sleep(0.09)\n    return self.linear(x).relu()\n"


class First(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        time.sleep(0.03)
        return self.linear(x).relu()


class Second(First):
    def forward(self, x):
        time.sleep(0.01)
        return self.linear(x).relu()


class Approving:
    """Stands for a verifier that a fault has slipped past, except in the code that it is told to refuse."""

    def __init__(self, refuses=()):
        self.refuses, self.asked = refuses, []

    def evaluate(self, target, candidate, *, trusted, thorough):
        self.asked.append((candidate.source, trusted, thorough))
        return Evaluation("wrong", "It races.") if candidate.source in self.refuses else samples.timed(2)


def traced(folder, device=samples.CPU):
    torch.manual_seed(0)
    model = nn.Sequential(First(), Second()).eval().to(device.name)
    call = Call((torch.randn(4, 16, device=device.name),))
    recording.save(Workload(model, (call,)), folder / "workload.pt")
    targets = [samples.target("first", ("0",), share=0.7), samples.target("second", ("1",), share=0.25)]
    for target, module in zip(targets, model, strict=True):
        target.guards.update(describe_guards([module], [call]))
    snapshot = Snapshot(str(folder / "workload.pt"), (__file__.rpartition("/")[0],), (__file__, samples.__file__))
    return Trace(device, snapshot, tuple(targets), {})


class Ending:
    """A run whose search is over, and whose compiled stock modes are on record as missing."""

    def __init__(self, store, trace, workers, missing=("default", "max-autotune")):
        self.store, self.trace, self.workers = store, trace, workers
        self.run = store.create_run(Settings("sleepy"))
        store.set_trace(self.run.id, trace)
        original = samples.edit(Candidate(""), "original")
        self.roots = {target.name: store.add_node(self.run.id, target.name, None, original) for target in trace.targets}
        for mode in missing:
            store.set_measurement(self.run.id, Measurement(mode, missing="Not in this test."))

    def add(self, target, source, speedup, author="playbook"):
        node = self.store.add_node(self.run.id, target, self.roots[target].id, samples.edit(Candidate(source), author))
        self.store.set_evaluation(node.id, samples.timed(speedup), 0.5)
        return node.id

    def baselines(self):
        return Baselines(self.store, self.run, self.trace, self.workers)

    def finish(self, evaluator=None):
        with closing(self.baselines()) as baselines:
            return finish(self.store, self.run, self.trace, self.workers, evaluator or Approving(), baselines)

    def log(self):
        return "\n".join(event.text for event in self.store.events(self.run.id))
