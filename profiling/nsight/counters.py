"""Picks the figures that explain a kernel out of Nsight Compute's two thousand counters."""

import math
import re
from collections.abc import Mapping, Sequence

from kernelgrove.profiling.nsight.profile import Kernel
from kernelgrove.profiling.nsight.report import Instruction, Launch

CARD = "device__attribute_display_name"
_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
_UTILIZATION = {
    "compute": f"sm__throughput{_OF_PEAK}",
    "tensor cores": f"sm__pipe_tensor_cycles_active{_OF_PEAK}",
    "memory": f"gpu__compute_memory_throughput{_OF_PEAK}",
    "L1": f"l1tex__throughput{_OF_PEAK}",
    "L2": f"lts__throughput{_OF_PEAK}",
    "DRAM": f"gpu__dram_throughput{_OF_PEAK}",
}
_TRAFFIC = {
    "DRAM read": "dram__bytes_read.sum",
    "DRAM write": "dram__bytes_write.sum",
    "L2 read": "l1tex__m_xbar2l1tex_read_bytes.sum",
    "L2 write": "l1tex__m_l1tex2xbar_write_bytes.sum",
}
_BLOCK_LIMITS = {
    "registers": "launch__occupancy_limit_registers",
    "shared memory": "launch__occupancy_limit_shared_mem",
    "warps": "launch__occupancy_limit_warps",
    "block slots": "launch__occupancy_limit_blocks",
}
_FLOPS_PER_INSTRUCTION = {"fadd": 1, "fmul": 1, "ffma": 2, "hadd": 2, "hmul": 2, "hfma": 4}
_TENSOR_PATH = re.compile(r"sm__ops_path_tensor_src_[a-z0-9_]+\.sum")
_STALL = re.compile(r"smsp__average_warps_issue_stalled_(?!selected)(\w+)_per_issue_active\.ratio")
_LONGEST_NAME = 60


def read_kernel(launch: Launch, instructions: Sequence[Instruction] = ()) -> Kernel:
    counters = launch.numbers
    seconds = counters.get("gpu__time_duration.sum")
    flops_per_second, peak_flops_per_second = _arithmetic(counters)
    fetched = counters.get("memory_l2_theoretical_sectors_global")
    grid = [int(size) for size in re.findall(r"\d+", launch.words.get("Grid Size", ""))]
    return Kernel(
        name=_short(launch.name),
        ms=_product(seconds, 1000),
        utilization={unit: percent / 100 for unit, percent in _pick(counters, _UTILIZATION).items()},
        traffic=_pick(counters, _TRAFFIC),
        flops=_product(flops_per_second, seconds),
        peak_flops_per_second=peak_flops_per_second,
        peak_bytes_per_second=_product(
            counters.get("dram__bytes.sum.peak_sustained"), counters.get("dram__cycles_elapsed.avg.per_second")
        ),
        blocks=math.prod(grid) if grid else None,
        multiprocessors=_whole(counters.get("device__attribute_multiprocessor_count")),
        occupancy=_product(counters.get("sm__warps_active.avg.pct_of_peak_sustained_active"), 0.01),
        occupancy_limit=_product(counters.get("sm__maximum_warps_per_active_cycle_pct"), 0.01),
        block_limits=_pick(counters, _BLOCK_LIMITS),
        stalls={m[1].replace("_", " "): cycles for name, cycles in counters.items() if (m := _STALL.fullmatch(name))},
        registers=_whole(counters.get("launch__registers_per_thread")),
        shared_bytes=_whole(counters.get("launch__shared_mem_per_block")),
        spilled=_share(counters.get("memory_l2_theoretical_sectors_local"), fetched),
        wasted=_share(
            counters.get("derived__memory_l2_theoretical_sectors_global_excessive"),
            counters.get("memory_l2_theoretical_sectors_global_ideal"),
        ),
        hottest=tuple(sorted(instructions, key=lambda instruction: -instruction.samples)[:8]),
    )


def _arithmetic(counters: Mapping[str, float]) -> tuple[float | None, float | None]:
    """Operations a second, and the peak of the units that do most of them."""
    clock = counters.get("sm__cycles_elapsed.avg.per_second")
    per_cycle = [
        flops * counters[name]
        for operation, flops in _FLOPS_PER_INSTRUCTION.items()
        if (name := f"smsp__sass_thread_inst_executed_op_{operation}_pred_on.sum.per_cycle_elapsed") in counters
    ]
    if clock is None or not per_cycle:
        return None, None
    path = max(filter(_TENSOR_PATH.fullmatch, counters), key=counters.__getitem__, default="")
    tensor, plain = counters.get(f"{path}.per_cycle_elapsed", 0), sum(per_cycle)
    if tensor > plain:  # Nsight's peak is that of sparse matrices, which is twice the dense one.
        peak = _product(counters.get(f"{path}.peak_sustained"), clock / 2)
    else:
        peak = _product(counters.get("sm__sass_thread_inst_executed_op_ffma_pred_on.sum.peak_sustained"), clock * 2)
    return (tensor + plain) * clock, peak


def _short(name: str) -> str:
    return re.split(r"[<(]", name.removeprefix("void "))[0][:_LONGEST_NAME] or name[:_LONGEST_NAME]


def _pick(counters: Mapping[str, float], names: Mapping[str, str]) -> dict[str, float]:
    return {label: counters[name] for label, name in names.items() if name in counters}


def _product(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a * b


def _share(part: float | None, rest: float | None) -> float | None:
    return None if part is None or rest is None else part / max(part + rest, 1)


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)
