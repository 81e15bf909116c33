"""Times single operators: eager, torch.compile, Liger Kernel where it is installed, and the playbook's kernel.

python benchmarks/operators.py [--device D] [--seconds S] [--no-compile] [WORD]...
"""

import argparse
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelgrove.core.runtime._capture import capturing
from kernelgrove.core.types import Device
from kernelgrove.profiling.clock import clock
from kernelgrove.profiling.lock import device_lock
from kernelgrove.profiling.roofline import measure_device
from kernelgrove.profiling.timer import Sample, interleave, median
from kernelgrove.profiling.trace import choose_device

sys.path.insert(0, str(Path(__file__).parent))
from operator_cases import Case, Operator, cases

ROTATED_BYTES = 128 << 20
"""Calls take turns on copies of their inputs, which together outgrow the last cache."""


def size_of(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def sampler(operator: Operator, turns: Iterator[tuple[Any, ...]], device: Device) -> Callable[[], Sample]:
    def step() -> None:
        for arguments in itertools.islice(turns, 4):
            operator(*arguments)

    step()
    if device.is_gpu:
        with suppress(RuntimeError):  # Liger's cross entropy waits for the card, so no graph can hold it.
            with capturing(graph := torch.cuda.CUDAGraph()):
                step()
            return partial(clock, graph.replay, device.name, 4)
        print("An operator of the next row cannot be captured, so its time includes its launches.", file=sys.stderr)
    return partial(clock, step, device.name, 4)


def measure(case: Case, device: Device, seconds: float, with_compile: bool) -> list[str]:
    module, function = case.launcher.split(".")
    kernels = importlib.import_module(f"kernelgrove.search.playbook.kernels.{module}{'' if device.is_gpu else '_cpu'}")
    operators = {"eager": case.eager, "ours": getattr(kernels, function)}
    if with_compile and case.compiles:
        torch.compiler.reset()
        mode = "max-autotune-no-cudagraphs" if device.is_gpu else "default"
        operators["compile"] = torch.compile(case.eager, dynamic=False, mode=mode)
    if case.liger and device.is_gpu and importlib.util.find_spec("liger_kernel"):
        operators["liger"] = case.liger

    first = case.arguments()
    exact = case.eager(*tree_map_only(Tensor, lambda t: t.float() if t.is_floating_point() else t, first))
    result = operators["ours"](*first)
    tolerance = 1e-2 if device.is_gpu else 1e-4
    torch.testing.assert_close(result, exact, rtol=tolerance, atol=tolerance, check_dtype=False)
    floor_us = 1e6 * size_of((first, result)) / device.bytes_per_second

    turns = itertools.cycle([first, *(case.arguments() for _ in range(1 + ROTATED_BYTES // size_of(first)))])
    with device_lock(device):
        samplers = {name: sampler(operator, turns, device) for name, operator in operators.items()}
        rounds = interleave(samplers, device, seconds)
    us = {name: 1e3 * median(rounds.times(name, device.is_gpu)).value for name in operators}
    best = min((name for name in us if name != "ours"), key=us.__getitem__)
    ratio = rounds.speedup("ours", best, on_device=device.is_gpu)
    times = [f"{us[name]:.0f}" if name in us else "" for name in ("eager", "compile", "liger", "ours")]
    floor = f"{floor_us:.0f}" if device.is_gpu else ""  # A CPU's bandwidth is measured in its cache.
    return [
        case.label,
        *times,
        floor,
        f"{ratio.value:.2f}x ({ratio.low:.2f} to {ratio.high:.2f}) {rounds.spoiled}".strip(),
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the operators whose label has one of these")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each operator")
    parser.add_argument("--no-compile", action="store_true")
    options = parser.parse_args()
    name = choose_device(options.device)
    device = measure_device(name, torch.float32 if name == "cpu" else torch.float16)
    print(f"{device.label}; {'float16' if device.is_gpu else 'float32'}; {dict(device.versions)}; microseconds\n")
    print("| Operator | Eager | Compile | Liger | Ours | Floor | Over the best other |\n" + "| --- " * 7 + "|")
    for case in cases(device):
        if any(word.lower() in case.label.lower() for word in options.words or [""]):
            print("|", " | ".join(measure(case, device, options.seconds, not options.no_compile)), "|", flush=True)


if __name__ == "__main__":
    main()
