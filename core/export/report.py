"""The report that goes with an export: what was measured, what is guarded, and who wrote and approved each edit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgrove.core.export.package import module_name
from kernelgrove.core.export.templates import render
from kernelgrove.core.types import Device, Finish, Interval, Node, Result, Target


@dataclass(frozen=True)
class Step:
    node: Node
    approval: str
    """Who approved this code, or why nobody had to."""


@dataclass(frozen=True)
class Winner:
    target: Target
    steps: tuple[Step, ...]
    """The edits from the target's own source to the code that is exported."""

    @property
    def node(self) -> Node:
        return self.steps[-1].node


def render_report(result: Result, device: Device, winners: Sequence[Winner], module: str, import_line: str) -> str:
    return render(
        "REPORT.md",
        result=result,
        device=device,
        winners=winners,
        module=module,
        import_line=import_line,
        finish=_finish(result.plan.finish),
        module_name=module_name,
        arguments=_arguments,
        facts=_facts,
        interval=_interval,
    )


def commit_message(result: Result, device: Device, name: str) -> str:
    label = " ".join(device.label.split())
    what = "generated kernels" if result.plan.winners else "the fastest stock PyTorch mode"
    return (
        f"Run the model with {what}\n\n"
        f"On {label} the workload takes {result.optimized.wall_ms.value:.3g} ms,\n"
        f"against {result.eager.wall_ms.value:.3g} ms eager and {result.stock.wall_ms.value:.3g} ms in the best stock"
        f" mode ({result.best_stock}).\nCalls outside what was verified run the original code.\n"
        f"See {name}/REPORT.md. KERNELGROVE_DISABLE=1 switches it off."
    )


def _interval(interval: Interval) -> str:
    return f"{interval.value:.4g} ({interval.low:.4g} to {interval.high:.4g})"


def _finish(finish: Finish) -> str:
    compiled = {"targets": "each replaced module is compiled", "model": "the whole model is compiled"}
    parts = [f"{compiled[finish.compile]} ({finish.mode})"] if finish.compile in compiled else []
    return " and ".join(parts + ["the whole call is replayed as a CUDA graph"] * finish.graph) or "none"


def _arguments(guards: Mapping[str, Any]) -> Iterator[str]:
    named = [(spec["name"], spec) for spec in guards.get("args", ())] + list(guards.get("kwargs", {}).items())
    return (f"{name}: {_value(spec)}" for name, spec in named)


def _value(spec: Mapping[str, Any]) -> str:
    if "shape" in spec:
        layout = "with the verified strides" if "strides" in spec else "contiguous"
        return f"{spec['dtype']}[{', '.join(map(str, spec['shape']))}] on {spec['device']}, {layout}"
    if isinstance(items := spec.get("items"), Mapping):
        return "{" + "; ".join(f"{key}: {_value(item)}" for key, item in items.items()) + "}"
    if items is not None:
        return f"({'; '.join(map(_value, items))})"
    return repr(spec["value"]) if "value" in spec else spec.get("text") or f"any {spec['type']}"


def _facts(guards: Mapping[str, Any], kind: str) -> list[str]:
    return [key.rpartition(":")[2] for key in guards.get("facts", ()) if key.rpartition(":")[0] == kind]
