"""Optimizes whole models, and sets each result beside the stock modes, an expert's alternatives and the roofline.

    python -P benchmarks/models.py                          every workload in benchmarks/workloads
    python -P benchmarks/models.py bert_base --out t.jsonl  one of them; the table covers all that t.jsonl holds
    python -P benchmarks/models.py demo my/workload.py      any other workload, on a CPU too

Each is a real run with the playbook alone, kept in the usual store. The table is Markdown, on standard output.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import get_args

from pydantic import TypeAdapter

from kernelgrove.core.errors import KernelgroveError
from kernelgrove.core.types import Device, Interval, Measurement, Result, Run, Settings, StockMode, Trace
from kernelgrove.profiling.model.field import Entrant
from kernelgrove.profiling.workers import WorkerFailed, Workers
from kernelgrove.search.baselines import Baselines
from kernelgrove.search.launch import checked
from kernelgrove.search.run import execute
from kernelgrove.search.trials import Trials, finish_name
from kernelgrove.storage.store import Store

HERE = Path(__file__).resolve().parent
WORKLOADS = {file.stem: str(file) for file in sorted((HERE / "workloads").glob("*.py"))}
PICKED_UP = ("fla", "mamba_ssm", "causal_conv1d")
"""Transformers uses these by itself wherever it can import them."""
MODES = get_args(StockMode)


@dataclass(frozen=True)
class Row:
    workload: str
    run: str
    device: Device
    result: Result
    alternatives: tuple[Measurement, ...]
    leads: Mapping[str, Interval]
    """How many times faster the plan is than each alternative, timed in turn with it."""
    floor_ms: float | None
    search_seconds: float
    seconds: float
    installed: tuple[str, ...]
    """Those of `PICKED_UP` that every column had."""


def measure(store: Store, settings: Settings, extras: Sequence[str], resume: bool) -> Iterator[Row]:
    """The run's row, and then the same with the floor and the alternatives, which take minutes more."""
    began, settings = time.monotonic(), checked(settings)
    run = next((run for run in store.runs() if resume and run.settings == settings), None) or store.create_run(settings)
    run = run if run.status == "done" else execute(store, run.id)
    seconds, trace = time.monotonic() - began, store.trace(run.id)
    if not (trace and run.result):
        raise KernelgroveError(f"Run {run.id} was {run.status}.")
    row = Row(
        workload=Path(settings.workload).stem if Path(settings.workload).is_absolute() else settings.workload,
        run=run.id,
        device=trace.device,
        result=run.result,
        alternatives=(),
        leads={},
        floor_ms=None,
        search_seconds=store.searched_seconds(run.id),
        seconds=seconds,
        installed=tuple(name for name in PICKED_UP if PathFinder.find_spec(name)),
    )
    yield row
    with Workers(store.run_folder(run.id) / "scratch") as workers:
        workers.use(replace(trace.snapshot, search_path=(*trace.snapshot.search_path, str(HERE))))
        floor = workers.run("model_floor:floor", float, trace.snapshot.file, trace.device, timeout=600)
        rivals = list(race_alternatives(store, run, trace, workers, extras))
    leads = {measurement.name: lead for measurement, lead in rivals if lead}
    yield replace(row, alternatives=tuple(one for one, _ in rivals), leads=leads, floor_ms=floor or None)


def alternatives(run: Run, device: Device, extras: Sequence[str]) -> Iterator[Entrant]:
    def package(name: str) -> dict[str, str]:
        return {"__init__.py": (HERE / "alternatives" / f"{name}.py").read_text()}

    assert run.result
    timed = {measurement.name for measurement in run.result.measurements if measurement.timing}
    compiled: StockMode = "reduce-overhead" if device.is_gpu else "default"
    if compiled in timed:
        yield Entrant("freezing", compiled, package("freezing"))
    if device.is_gpu:
        mode: StockMode = "graph" if "graph" in timed else compiled
        if PathFinder.find_spec("liger_kernel", [*extras, *sys.path]):
            yield Entrant("Liger", mode, package("liger"))
        if found := [name for name in PICKED_UP if PathFinder.find_spec(name, list(extras))]:
            yield Entrant(" + ".join(found), mode)


def race_alternatives(
    store: Store, run: Run, trace: Trace, workers: Workers, extras: Sequence[str]
) -> Iterator[tuple[Measurement, Interval | None]]:
    assert run.result
    plain = replace(trace.snapshot, libraries=())  # A library that is imported ahead of time would not see the extras.
    with closing(Baselines(store, run, trace, workers)) as baselines:
        trials, field, plan = Trials(store, run, trace, baselines), baselines.field, run.result.plan
        ours = trials.trial([store.node(node) for node in plan.winners], plan.finish).entrant
        for rival in alternatives(run, trace.device, extras):
            try:
                workers.use(plain)
                field.start(ours)
                workers.use(
                    plain if rival.name == "freezing" else replace(plain, search_path=(*plain.search_path, *extras))
                )
                rounds = field.race([rival, ours], 3)
                yield (
                    rival.measured(rounds, baselines.check.outputs(rival).error),
                    rounds.speedup(ours.name, rival.name),
                )
            except WorkerFailed as failure:
                yield rival.missing(failure), None
            rival.close()


def table(rows: Sequence[Row]) -> str:
    heads = ["Workload", *MODES, "Alternatives", "Kernelgrove", "Floor", "Over best stock", "Error (eager's)"]
    heads += ["Peak MiB (eager's)", "Search, run (s)"]
    lines = [f"| {' | '.join(cells)} |" for cells in (heads, ["---"] * len(heads), *map(_cells, rows))]
    notes = dict.fromkeys(note for row in rows for note in _notes(row))
    # Where nothing compiled, the ratio is over eager code and would swamp the rest.
    counted = [row for row in rows if any(one.timing and one.name in MODES[2:] for one in row.result.measurements)]
    if len(counted) > 1:
        mean = statistics.geometric_mean(row.result.speedup.value for row in counted)
        notes[f"Geometric mean over the {len(counted)} workloads that torch.compile can take: {mean:.2f}x."] = None
    return "\n".join([*lines, "", *(f"- {note}" for note in notes)])


def _cells(row: Row) -> list[str]:
    result, gain = row.result, row.result.speedup
    by_name = {measurement.name: measurement for measurement in result.measurements}
    times = {name: one.timing for name, one in by_name.items()} | {
        "eager": result.eager,
        result.best_stock: result.stock,
    }
    stock = [f"{timing.wall_ms.value:.3g}" if (timing := times.get(mode)) else "" for mode in MODES]
    stock = [f"**{cell}**" if mode == result.best_stock else cell for mode, cell in zip(MODES, stock, strict=True)]
    rivals = [
        f"{one.name} {one.timing.wall_ms.value:.3g} ({row.leads[one.name].value:.2f}x ours)"
        for one in row.alternatives
        if one.timing
    ]
    name = finish_name(result.plan.finish) if result.plan.winners else "stock"
    ours = by_name[name] if result.plan.winners else result.measurements[-1]
    return [
        row.workload,
        *stock,
        ", ".join(rivals),
        f"{result.optimized.wall_ms.value:.3g} ({name})",
        _number(row.floor_ms, ".3g"),
        f"{gain.value:.2f}x ({gain.low:.2f} to {gain.high:.2f})",
        f"{_number(result.verdict.error, '.2g')} ({_number(by_name['eager'].error, '.2g')})",
        f"{(ours.peak_bytes or 0) >> 20} ({(by_name['eager'].peak_bytes or 0) >> 20})",
        f"{row.search_seconds:.0f}, {row.seconds:.0f}",
    ]


def _notes(row: Row) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in row.device.versions.items())
    yield f"Wall times in ms on {row.device.label}; {versions}."
    if lacking := [name for name in PICKED_UP if name not in row.installed]:
        yield f"The stock modes ran without the optional {', '.join(lacking)}."
    for one in (*(one for one in row.result.measurements if one.name in MODES), *row.alternatives):
        if one.missing:
            yield f"{row.workload}, {one.name}: {one.missing.splitlines()[0][:160]}"


def _number(value: float | None, form: str) -> str:
    return "unknown" if value is None else format(value, form)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--minutes", type=float, default=1.5, help="the search's time limit")
    parser.add_argument("--iterations", type=int)
    parser.add_argument("--stock", action="append", default=[], help="measure only this torch.compile mode")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, help="a JSON Lines file that gains a row for each workload")
    parser.add_argument("--resume", action="store_true", help="take up the latest run that has these settings")
    parser.add_argument("--extras", type=Path, help="a folder of packages that only the alternatives may import")
    options = parser.parse_args()
    store, form, status = Store(), TypeAdapter(Row), 0
    lines = options.out.read_text().splitlines() if options.out and options.out.exists() else []
    rows = {row.workload: row for row in map(form.validate_json, lines)}
    extras = [str(options.extras.resolve())] if options.extras else []
    for name in options.workloads:
        print(f"Optimizing {name}", file=sys.stderr)
        settings = Settings(
            WORKLOADS.get(name, name),
            options.device,
            options.minutes,
            options.iterations,
            ("playbook",),
            stock=tuple(options.stock),
        )
        try:
            for row in measure(store, settings, extras, options.resume):
                rows[row.workload] = row
                if options.out:
                    with options.out.open("ab") as out:
                        out.write(form.dump_json(row) + b"\n")
        except KernelgroveError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            status = error.exit_status
    print(table(list(rows.values())))
    return status


if __name__ == "__main__":
    sys.exit(main())
