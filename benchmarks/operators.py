"""Times single operators: eager, torch.compile, Liger Kernel where it is installed, and the playbook's kernel.

python benchmarks/operators.py [--device D] [--seconds S] [--no-compile] [WORD]...
"""

import argparse
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelgrove.core.types import Device
from kernelgrove.profiling.clock import clock
from kernelgrove.profiling.lock import device_lock
from kernelgrove.profiling.roofline import measure_device
from kernelgrove.profiling.timer import Sample, interleave, median
from kernelgrove.profiling.trace import choose_device

Operator = Callable[..., Any]
Values = Callable[..., Tensor]

ROTATED_BYTES = 128 << 20
"""Calls take turns on copies of their inputs, which together outgrow the last cache."""


@dataclass(frozen=True)
class Case:
    """`eager` and `liger` take the arguments of the launcher, which is named `module.function`."""

    label: str
    launcher: str
    arguments: Callable[[], tuple[Any, ...]]
    eager: Operator
    liger: Operator | None = None


def liger(name: str) -> Operator:
    return getattr(importlib.import_module("liger_kernel.transformers.functional"), f"liger_{name}")


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def row_cases(values: Values, is_gpu: bool) -> Iterator[Case]:
    n, side = (8192, 512) if is_gpu else (1024, 64)
    yield Case(
        f"RMSNorm {n} x {n}",
        "rms_norm.rms_norm",
        lambda: (values(n, n), values(n), 1e-6),
        rms_norm,
        lambda *arguments: liger("rms_norm")(*arguments),
    )
    yield Case(
        f"add + LayerNorm {n} x {n}",
        "layer_norm.add_layer_norm",
        lambda: (values(n, n), values(n, n), values(n), values(n), 1e-5),
        lambda x, residual, *rest: (F.layer_norm(summed := x + residual, (n,), *rest), summed),
    )
    yield Case(
        f"softmax {n} x {n}",
        "softmax.softmax",
        lambda: (values(n, n),),
        lambda x: x.softmax(-1),
        lambda x: liger("softmax")(x),
    )
    yield Case(
        f"SwiGLU {n} x {n}",
        "gated.gated",
        lambda: (values(n, n), values(n, n), "silu"),
        lambda gate, up, _: F.silu(gate) * up,
        lambda gate, up, _: liger("swiglu")(gate, up),
    )
    yield Case(
        f"RoPE 16 x {n} x 128",
        "rope.rope",
        lambda: (values(1, n, 16, 128).transpose(1, 2), values(n, 128), values(n, 128)),
        rope,
    )
    yield Case(
        f"GroupNorm + SiLU 2 x 128 x {side} x {side}, channels last",
        "group_norm.group_norm",
        lambda: (values(2, side, side, 128).permute(0, 3, 1, 2), 32, values(128), values(128), 1e-6, "silu"),
        lambda *arguments: F.silu(F.group_norm(*arguments[:-1])),
    )


def sequence_cases(values: Values, is_gpu: bool) -> Iterator[Case]:
    rows, channels = (8192, 6144) if is_gpu else (128, 1024)
    yield Case(
        f"cross entropy {rows} x 32000",
        "cross_entropy.cross_entropy",
        lambda: (logits := values(rows, 32000), torch.randint(32000, (rows,), device=logits.device)),
        F.cross_entropy,
        lambda logits, targets: liger("cross_entropy")(logits, targets),
    )
    yield Case(
        f"causal conv1d + SiLU 1 x {channels} x 1024",
        "causal_conv.causal_conv",
        lambda: (values(1, channels, 1024), values(channels, 1, 4), values(channels), "silu"),
        lambda x, weight, bias, _: F.silu(F.conv1d(x, weight, bias, padding=3, groups=channels)[..., :1024]),
    )


def attention_case(values: Values, heads: int, kv_heads: int, queries: int, keys: int, size: int, causal: bool) -> Case:
    def arguments() -> tuple[Any, ...]:
        return values(1, queries, heads, size).transpose(1, 2), *values(2, 1, kv_heads, keys, size), None, causal

    return Case(
        f"attention {heads}/{kv_heads} heads x {size}, {queries} x {keys}{', causal' * causal}",
        "attention.attention",
        arguments,
        lambda q, k, v, mask, causal: F.scaled_dot_product_attention(q, k, v, mask, 0, causal, enable_gqa=True),
    )


def linear_case(values: Values, rows: int, transposed: bool) -> Case:
    def arguments() -> tuple[Any, ...]:
        weight = values(768, 3072).T if transposed else values(3072, 768)
        return values(rows, 768) / 28, weight, values(3072), "gelu"

    return Case(
        f"linear + GELU {rows} x 768 x 3072{', transposed' * transposed}",
        "linear.linear",
        arguments,
        lambda x, weight, bias, _: F.gelu(F.linear(x, weight, bias)),
    )


def cases(device: Device) -> Iterator[Case]:
    def values(*shape: int) -> Tensor:
        return torch.randn(shape, device=device.name, dtype=torch.float16 if device.is_gpu else torch.float32)

    yield from row_cases(values, device.is_gpu)
    yield from sequence_cases(values, device.is_gpu)
    if not device.is_gpu:
        yield attention_case(values, 4, 4, 1024, 1024, 32, True)
        yield attention_case(values, 16, 8, 512, 512, 128, True)
        yield attention_case(values, 12, 12, 197, 197, 64, False)
        yield attention_case(values, 32, 8, 1, 2048, 128, False)
        yield from (linear_case(values, rows, False) for rows in (1, 16, 128, 1024))
        yield from (linear_case(values, rows, True) for rows in (1, 128))


def size_of(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def sampler(operator: Operator, turns: Iterator[tuple[Any, ...]], device: Device) -> Callable[[], Sample]:
    def step() -> None:
        for arguments in itertools.islice(turns, 4):
            operator(*arguments)

    step()
    if not device.is_gpu:
        return partial(clock, step, device.name, 4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return partial(clock, graph.replay, device.name, 4)


def measure(case: Case, device: Device, seconds: float, with_compile: bool) -> list[str]:
    module, function = case.launcher.split(".")
    kernels = importlib.import_module(f"kernelgrove.search.playbook.kernels.{module}{'' if device.is_gpu else '_cpu'}")
    operators = {"eager": case.eager, "ours": getattr(kernels, function)}
    if with_compile:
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
