"""Small values of the shared types, for tests that need no model."""

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.types import Device, Edit, Evaluation, Interval, Settings, Snapshot, Target, Timing, Trace

CPU = Device("cpu", "Some processor", 1e10, 1e11)
GPU = Device("cuda:0", "Some card", 3e12, 8e14, "sm_90")


def target(name="block", paths=None, share=0.5, eager_ms=10.0, floor_ms=1.0, source=None):
    return Target(
        name=name,
        class_name=name.title(),
        paths=paths or (name,),
        source=source or f"def forward(self, x):\n    return self.{name}(x)\n",
        outline="x: float32[4, 8]",
        recording="",
        guards={},
        calls=1,
        eager_ms=eager_ms,
        floor_ms=floor_ms,
        share=share,
        worth=share * (1 - floor_ms / eager_ms),
    )


def trace(*targets, device=CPU):
    return Trace(device, Snapshot(""), targets or (target(),), {"": 20.0})


def edit(code, author="playbook", **fields):
    candidate = code if isinstance(code, Candidate) else Candidate(f"def forward(self, x):\n    return x  # {code}\n")
    return Edit(candidate, author, fields.pop("title", str(code)[:40]), fields.pop("reason", ""), **fields)


def timed(speedup, eager_ms=10.0, spread=0.01, **fields):
    def around(value):
        return Interval(value, value * (1 - spread), value * (1 + spread))

    timing, baseline = Timing(around(eager_ms / speedup)), Timing(around(eager_ms))
    return Evaluation("timed", "Right.", timing=timing, baseline=baseline, speedup=around(speedup), **fields)


class Planted:
    """A run in a store, with a root for each target."""

    def __init__(self, store, *targets, device=CPU, **settings):
        self.store, self.trace = store, trace(*targets, device=device)
        self.run = store.create_run(Settings("demo", **settings))
        self.id = self.run.id
        store.set_trace(self.id, self.trace)
        self.roots = {t.name: self._root(t) for t in self.trace.targets}
        self.root = self.roots[self.trace.targets[0].name]

    def _root(self, target):
        root = self.store.add_node(self.id, target.name, None, edit(Candidate(target.source), "original"))
        self.store.set_evaluation(root.id, timed(1, target.eager_ms), 0)
        return self.store.node(root.id)

    def add(self, parent, code, evaluation=None, author="playbook", reward=0, **fields):
        node = self.store.add_node(self.id, parent.target, parent.id, edit(code, author, **fields))
        if evaluation:
            self.store.set_evaluation(node.id, evaluation, reward)
        return self.store.node(node.id)
