"""Names a kernel's bottleneck. Causes come before symptoms: spills and scattered reads both look like bandwidth."""

from collections.abc import Callable, Sequence

from kernelgrove.core.types import Evaluation
from kernelgrove.profiling.nsight import report
from kernelgrove.profiling.nsight.counters import CARD, read_kernel
from kernelgrove.profiling.nsight.profile import Bottleneck, Diagnosis, Kernel, Profile

_BUSY = 0.6
"""The share of a unit's peak from which Nsight itself calls the unit a limit."""
_WASTED, _LOW_OCCUPANCY, _IDLE = 0.4, 0.3, 0.5
_MOST_REGISTERS = 255
_LAUNCH_MS = 0.005
"""A kernel shorter than this spends most of its time starting and ending."""

_ADVICE: dict[Bottleneck, str] = {
    "spills": "Use smaller tiles or more warps, so that a thread's values fit in its registers.",
    "small grid": "Launch more blocks: use smaller tiles, or split the reduction among blocks.",
    "uncoalesced": "Make neighbouring threads touch neighbouring addresses, or transpose a tile after loading it.",
    "compute": "Only less arithmetic, or a faster unit for it, will help.",
    "bandwidth": "Move fewer bytes: fuse it with its neighbours, or keep intermediate values in a narrower type.",
    "occupancy": "Use fewer registers or less shared memory for a block, so that more warps hide the latency.",
    "latency": "Keep more loads in flight: larger tiles, more pipeline stages or fewer barriers.",
    "launch overhead": "Launch less often: fuse neighbouring kernels, or replay the call as a CUDA graph.",
    "unknown": "",
}


def from_nsight(output: str, source_page: str = "", evaluation: Evaluation | None = None) -> Profile | None:
    """The profile in what `ncu --csv` printed, or None if no kernel was launched."""
    launches, instructions = report.parse(output), report.parse_source(source_page)
    if not launches:
        return None
    kernels = tuple(read_kernel(launch, instructions.get(launch.name, ())) for launch in launches)
    idle = _idle(evaluation)
    return Profile("nsight", kernels, diagnose_call(kernels, idle), launches[0].words.get(CARD, ""), idle=idle)


def from_compiler(evaluation: Evaluation) -> Profile | None:
    """What can be said without counters, or None if the evaluation has no figures from a GPU or its compiler."""
    kernels = tuple(
        Kernel(
            f"{k.name} ({k.capability})",
            registers=k.registers,
            shared_bytes=k.shared_bytes,
            spilled_bytes=k.spilled_bytes,
        )
        for k in evaluation.compiled
    )
    idle = _idle(evaluation)
    if not kernels and idle is None:
        return None
    return Profile("compiler", kernels, diagnose_call(kernels, idle), idle=idle)


def diagnose_call(kernels: Sequence[Kernel], idle: float | None = None) -> Diagnosis:
    """The bottleneck that accounts for most of a call's time, told of the slowest kernel that has it."""
    if idle is not None and idle > _IDLE:
        sentence = f"The card waits for the host to launch kernels during {idle:.0%} of the call."
        return Diagnosis("launch overhead", sentence, _ADVICE["launch overhead"], severity=idle)
    found = [(kernel.ms or 0, diagnose(kernel)) for kernel in kernels]
    found = [(ms, diagnosis) for ms, diagnosis in found if diagnosis.bottleneck != "unknown"]
    if not found:
        return Diagnosis("unknown", "These figures show no spills and no launch overhead, and can tell no more.", "")
    totals = {name: sum(ms for ms, diagnosis in found if diagnosis.bottleneck == name) for name in _RULES}
    return max(found, key=lambda item: (totals[item[1].bottleneck], item[0]))[1]


def diagnose(kernel: Kernel) -> Diagnosis:
    for bottleneck, rule in _RULES.items():
        if finding := rule(kernel):
            severity, words = finding
            return Diagnosis(bottleneck, f"{kernel.name} {words}.", _ADVICE[bottleneck], kernel.name, min(severity, 1))
    return Diagnosis("unknown", f"These figures cannot tell what limits {kernel.name}.", "", kernel.name)


def relief(parent: Profile, child: Profile) -> float:
    """How far the child has removed its parent's bottleneck, from 0 to 1. A unit at its peak is no fault to remove."""
    before = parent.diagnosis
    if before.bottleneck == "launch overhead" and not before.kernel:
        return 0 if child.idle is None else max(0, 1 - child.idle / before.severity)
    if before.bottleneck in ("bandwidth", "compute", "unknown") or not before.severity:
        return 0
    if child.origin != parent.origin or not child.kernels:
        return 0
    left = [finding[0] for kernel in child.kernels if (finding := _RULES[before.bottleneck](kernel))]
    return max(0, 1 - max(left, default=0) / before.severity)


def _idle(evaluation: Evaluation | None) -> float | None:
    timing = evaluation.timing if evaluation else None
    if timing is None or timing.device_ms is None:
        return None
    return max(0, 1 - timing.device_ms.value / timing.wall_ms.value)


Finding = tuple[float, str] | None


def _spills(k: Kernel) -> Finding:
    if k.spilled and k.spills:
        return k.spilled, f"spills registers: {k.spilled:.0%} of its memory accesses are its own spilled values"
    if k.spilled_bytes:
        severity = k.spilled_bytes / (k.spilled_bytes + 4 * (k.registers or 0))
        return severity, f"spills registers: {k.spilled_bytes:,} bytes a thread do not fit in them"
    if k.spilled is None and k.spilled_bytes is None and k.registers == _MOST_REGISTERS and not _compute(k):
        return 1 - k.utilization.get("compute", 0), f"probably spills: a thread uses all {k.registers} registers"
    return None


def _launch_overhead(k: Kernel) -> Finding:
    if k.ms and k.ms < _LAUNCH_MS:
        return 1 - k.ms / _LAUNCH_MS / 2, f"runs for only {k.ms * 1000:.1f} µs, most of it the cost of any launch"
    return None


def _small_grid(k: Kernel) -> Finding:
    if k.blocks and k.multiprocessors and k.blocks < k.multiprocessors * _BUSY and _busiest(k) < _BUSY:
        words = f"leaves the card idle: it has {k.blocks} blocks for {k.multiprocessors} multiprocessors"
        return 1 - k.blocks / k.multiprocessors, words
    return None


def _uncoalesced(k: Kernel) -> Finding:
    if k.wasted is not None and k.wasted > _WASTED and k.utilization.get("compute", 0) < _BUSY:
        return k.wasted, f"makes uncoalesced accesses: {k.wasted:.0%} of the sectors that it moves are wasted"
    return None


def _compute(k: Kernel) -> Finding:
    busy = k.utilization.get("compute", 0)
    if busy < _BUSY or busy < _busiest(k):
        return None
    unit = "the tensor cores" if k.utilization.get("tensor cores", 0) >= _BUSY else "arithmetic"
    return busy, f"is bound by {unit}, at {busy:.0%} of the peak"


def _bandwidth(k: Kernel) -> Finding:
    dram, memory = k.utilization.get("DRAM", 0), k.utilization.get("memory", 0)
    if dram >= _BUSY:
        return dram, f"is bound by memory bandwidth, at {dram:.0%} of the DRAM peak"
    return (memory, f"is bound by cache bandwidth, at {memory:.0%} of the peak") if memory >= _BUSY else None


def _occupancy(k: Kernel) -> Finding:
    if k.occupancy_limit is not None and k.occupancy_limit < _LOW_OCCUPANCY and _busiest(k) < _BUSY:
        words = f"has too few warps to hide latency: occupancy is held to {k.occupancy_limit:.0%} by {k.limiter}"
        return 1 - k.occupancy_limit, words
    return None


def _latency(k: Kernel) -> Finding:
    if not k.stalls or _busiest(k) >= _BUSY:
        return None
    reason = max(k.stalls, key=k.stalls.__getitem__)
    return 1 - _busiest(k), f"keeps no unit more than {_busiest(k):.0%} busy: its warps mostly stall on {reason}"


def _busiest(k: Kernel) -> float:
    return max(k.utilization.get(unit, 0) for unit in ("compute", "memory", "DRAM"))


_RULES: dict[Bottleneck, Callable[[Kernel], Finding]] = {
    "spills": _spills,
    "launch overhead": _launch_overhead,
    "small grid": _small_grid,
    "uncoalesced": _uncoalesced,
    "compute": _compute,
    "bandwidth": _bandwidth,
    "occupancy": _occupancy,
    "latency": _latency,
}
