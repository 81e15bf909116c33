"""The values that cross the layers. Nothing here imports torch, and all of it survives JSON. Times are in ms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from kernelgrove.core.candidate import Candidate

Review = Literal["before-run", "before-export", "off"]
Author = Literal["original", "playbook", "tuner", "claude", "agent", "user"]
StockMode = Literal["eager", "graph", "default", "reduce-overhead", "max-autotune"]


@dataclass(frozen=True)
class Settings:
    """What the user asked of a run."""

    workload: str
    """An absolute path, or a name such as `demo`."""
    device: str = "auto"
    """One device, several joined by commas, or `all`."""
    minutes: float = 10
    """The search's time limit."""
    iterations: int | None = None
    """The most candidates to evaluate."""
    proposers: tuple[str, ...] = ()
    """Empty means the playbook, and Claude too where credentials exist."""
    max_cost: float = 5
    model: str = "claude-opus-5-6"
    review: Review = "before-export"
    sandbox: bool = True
    free: tuple[str, ...] = ()
    """Input dimensions that may take any size, as `ARGUMENT:DIMENSION`."""
    seed: int = 0
    start: str = ""
    """A file with the user's own kernel for the whole model, from which the search goes on."""
    stock: tuple[str, ...] = ()
    """The compiled stock modes to measure. Empty means all."""
    ray: str = ""
    """The address of a Ray cluster that does all the work on devices."""
    gpus: int | None = None
    """How many of the cluster's GPUs to take, if not all."""
    send: tuple[str, ...] = ()
    """Files and folders that the cluster needs, beyond the source files that the workload imports."""


@dataclass(frozen=True)
class Device:
    name: str
    """As torch spells it: `cpu` or `cuda:0`."""
    label: str
    """The card or the processor."""
    bytes_per_second: float
    flops_per_second: float
    """Measured, in the workload's main dtype."""
    capability: str = ""
    """Such as `sm_90`; empty on a CPU."""
    uuid: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_gpu(self) -> bool:
        return self.name.startswith("cuda")


@dataclass(frozen=True)
class Snapshot:
    """A loaded workload, saved so that any worker can open it."""

    file: str
    search_path: tuple[str, ...] = ()
    """Folders that go on `sys.path` before the file, or a target's recording, is opened."""
    code: tuple[str, ...] = ()
    """The user's own source files that opening it imports: all of theirs that a confined worker may read."""
    libraries: tuple[str, ...] = ()
    """Installed modules that it needs, which the fork server imports ahead of time."""


@dataclass(frozen=True)
class Target:
    """A `forward` that one candidate can replace in several like modules, for one kind of call."""

    name: str
    """Unique in its run, and a Python module name, such as `decoder_layer`."""
    class_name: str
    paths: tuple[str, ...]
    """The modules that share it, as `get_submodule` spells them."""
    source: str
    """The source of its `forward`, followed by that of the submodules and functions that this calls."""
    outline: str
    """Its weights, attributes and arguments in words: shapes, strides and dtypes, never values."""
    recording: str
    """The file that `core.recording.load` opens as a `Recording`."""
    guards: Mapping[str, Any]
    """What the exported runtime checks before a call takes a candidate."""
    calls: int
    """Calls in one run of the workload, over all its modules."""
    eager_ms: float
    """One call."""
    floor_ms: float
    """One call at the roofline."""
    share: float
    """Of the whole model's time, from 0 to 1."""
    worth: float
    borrowed: tuple[str, ...] = ()
    """The submodules that it shares with another part of the model, whose paths lie there."""

    @property
    def trains(self) -> bool:
        """Whether its calls are part of a training step, so that a candidate needs a backward."""
        return "training" in self.guards

    def lies_in(self, other: "Target") -> bool:
        return all(map(other._holds, self.paths))

    def overlaps(self, other: "Target") -> bool:
        """Whether one lies inside the other. Two kinds of call to the same modules do not overlap."""
        return any(map(other._holds, self.paths)) or any(map(self._holds, other.paths))

    def _holds(self, path: str) -> bool:
        return path in self.borrowed or any(_inside(path, own) for own in self.paths)


def _inside(inner: str, outer: str) -> bool:
    return inner != outer and (not outer or inner.startswith(f"{outer}."))


@dataclass(frozen=True)
class Trace:
    """Where an unmodified model's time goes."""

    device: Device
    snapshot: Snapshot
    targets: tuple[Target, ...]
    """Worthiest first."""
    module_ms: Mapping[str, float]
    """Each module's time in one eager run, its children's included, by path. The model's own path is empty."""

    @property
    def trains(self) -> bool:
        return any(target.trains for target in self.targets)


@dataclass(frozen=True)
class Interval:
    """An estimate and its confidence interval."""

    value: float
    low: float
    high: float

    @property
    def hides_a_gain(self) -> bool:
        """Whether a speed-up is no win, and yet may be one of more than a tenth."""
        return self.low <= 1 and self.high > 1.1

    @property
    def cautious(self) -> float:
        """About one standard error below the estimate, for choosing among speed-ups.

        By the estimate, the noisiest among equals would win. The low end of a few rounds is one unlucky sample.
        """
        return self.value - (self.value - self.low) / 3


@dataclass(frozen=True)
class Timing:
    wall_ms: Interval
    device_ms: Interval | None = None
    """On a GPU, the time that the card was busy."""

    @property
    def compared_ms(self) -> float:
        """What a candidate's speed-up compares. On a GPU that leaves out the launches, as a graph will."""
        return (self.device_ms or self.wall_ms).value


@dataclass(frozen=True)
class Verdict:
    accepted: bool
    reason: str
    error: float | None = None
    """The largest relative error against the high-precision reference."""
    eager_error: float | None = None


@dataclass(frozen=True)
class CompiledKernel:
    """What the GPU compiler says of one kernel."""

    name: str
    capability: str
    registers: int
    spilled_bytes: int
    shared_bytes: int


Outcome = Literal["timed", "untimed", "wrong", "error", "crashed", "timeout"]
"""`untimed` is a right Triton candidate on a machine with no GPU. `error` failed to build, or raised."""


@dataclass(frozen=True)
class Evaluation:
    outcome: Outcome
    reason: str
    seconds: float = 0
    verdict: Verdict | None = None
    timing: Timing | None = None
    baseline: Timing | None = None
    """The target's own code, timed in turn with the candidate."""
    speedup: Interval | None = None
    worst_speedup: float | None = None
    """On the recorded shape where it does worst."""
    peak_bytes: int | None = None
    baseline_peak_bytes: int | None = None
    compiled: tuple[CompiledKernel, ...] = ()

    @property
    def right(self) -> bool:
        return self.outcome in ("timed", "untimed")


@dataclass(frozen=True)
class Edit:
    """A step from one candidate to the next."""

    candidate: Candidate
    author: Author
    title: str
    reason: str
    recipe: tuple[str, ...] = ()
    """The playbook entries that made it, if the playbook did, or the tuner from such a candidate."""
    prompt: str = ""
    reply: str = ""
    cost: float = 0


@dataclass(frozen=True)
class Node:
    """An edit in a target's tree. The root holds the target's own source, and has no parent."""

    id: int
    run: str
    target: str
    parent: int | None
    edit: Edit
    created: datetime
    evaluation: Evaluation | None = None
    reward: float = 0


Action = Literal["approve", "reject", "hint", "branch", "prune", "pin", "unpin"]


@dataclass(frozen=True)
class Decision:
    """A person's word on a node, recorded against the hash of its code."""

    action: Action
    node: int
    digest: str
    by: str
    at: datetime
    text: str = ""


@dataclass(frozen=True)
class Finish:
    """How the model runs around its kernels."""

    compile: Literal["nothing", "targets", "model"] = "nothing"
    mode: Literal["default", "reduce-overhead", "max-autotune"] = "default"
    """Of `torch.compile`."""
    graph: bool = False
    """Whether the whole call is replayed as a CUDA graph."""
    trains: bool = False
    """Whether the compiled model also takes calls that need gradients."""


@dataclass(frozen=True)
class Plan:
    """The winners, by node, and the finishing mode. With no winners it is a stock mode."""

    winners: tuple[int, ...] = ()
    finish: Finish = Finish()


@dataclass(frozen=True)
class Measurement:
    """The whole model in one stock mode, or under one plan."""

    name: str
    timing: Timing | None = None
    missing: str = ""
    """Why there is no timing: the error, or the time limit that it ran past."""
    setup_seconds: float = 0
    error: float | None = None
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Result:
    """How a run ended. The three timings were taken in turn, the last of them on the exported package."""

    plan: Plan
    best_stock: StockMode
    eager: Timing
    stock: Timing
    optimized: Timing
    speedup: Interval
    """Over the best stock mode."""
    verdict: Verdict
    served: int = 0
    """Calls that the kernels served in one run of the workload."""
    fallen_back: int = 0
    extra_bytes: int = 0
    measurements: tuple[Measurement, ...] = ()
    """Every stock mode and every finishing mode that was tried."""


Status = Literal["starting", "tracing", "searching", "paused", "finishing", "done", "failed", "stopped", "interrupted"]


@dataclass(frozen=True)
class Run:
    id: str
    settings: Settings
    status: Status
    created: datetime
    message: str = ""
    """What it is doing now, or why it failed."""
    device: Device | None = None
    candidates: int = 0
    cost: float = 0
    result: Result | None = None
