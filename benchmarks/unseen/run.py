"""Optimizes each architecture on the CPU with the playbook, and tries the exported package in a fresh process.

So is a second package, with the playbook's first edit of every target, faster or not, which shows what it matches.
The exit status is 1 after a crash, a wrong result or an export that serves nothing.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.export.package import render_package, write_package
from kernelgrove.core.types import Target
from kernelgrove.search.finish import TOO_NOISY
from kernelgrove.search.playbook.rewrite import rewrite_file
from kernelgrove.storage.store import Store

sys.path.insert(0, str(HERE := Path(__file__).parent))
from applied import tried
from architectures import ARCHITECTURES

Row = dict[str, Any]
MOST_ERROR = 1e-3
EXPORT, STOCK, NOISY = "verified export", "stock is fastest", "too noisy to tell"
_FRESH = multiprocessing.get_context("forkserver")  # Each child shares nothing with a run, and skips these imports.
_FRESH.set_forkserver_preload(["transformers.modeling_utils", "torch._inductor.config", "kernelgrove.storage.store"])
_taping = threading.Lock()  # Recording a tape sets hooks for the whole process.
_WORKLOAD = """import functools
from architectures import build

built = functools.cache(lambda: build({name!r}))
get_model, get_inputs = lambda: built()[0], lambda: built()[1]
"""


def measure(name: str, folder: Path, options: list[str], threads: int) -> Row:
    """The folder is also the run's store and its TMPDIR, so runs side by side neither recall nor wait for another."""
    folder.mkdir()
    shutil.copy(HERE / "architectures.py", folder)
    (workload := folder / "workload.py").write_text(_WORKLOAD.format(name=name))
    own = {"KERNELGROVE_HOME": str(folder / "home"), "TMPDIR": str(folder), "OMP_NUM_THREADS": str(threads)}
    fixed = ("--device", "cpu", "--proposer", "playbook", "--json", "--out", str(folder / "fast_model"))
    command = [sys.executable, "-P", "-m", "kernelgrove", "optimize", str(workload), *fixed, *options]
    began = time.monotonic()
    try:
        run = json.loads(subprocess.check_output(command, env=os.environ | own, stderr=subprocess.PIPE, text=True))
        row = {"name": name, "seconds": time.monotonic() - began, "speedup": run["speedup"]}
        row |= _searched(Store(folder / "home"), run["run"], folder / "every_edit")
        with ProcessPoolExecutor(1, _FRESH) as process:
            row |= process.submit(tried, name, str(folder), ("fast_model", "every_edit")).result()
    except Exception as failure:
        return {"name": name, "outcome": "crashed", "reason": getattr(failure, "stderr", repr(failure))[-2000:]}
    return row | {"outcome": _outcome(row["fast_model"], row["every_edit"], run["result"])}


def _outcome(export: Row, every: Row, result: Row) -> str:
    if max(export["error"], every["error"]) > MOST_ERROR:
        return "wrong"
    if result["plan"]["winners"]:
        return EXPORT if export["served"] else "serves nothing"
    return NOISY if result["verdict"]["reason"].startswith(TOO_NOISY) else STOCK


def _searched(store: Store, run: str, package: Path) -> Row:
    trace = store.trace(run)
    assert trace
    edits = [(node, node.evaluation) for node in store.nodes(run) if node.evaluation and node.parent is not None]
    refused = [f"{node.target}: {evaluation.reason}" for node, evaluation in edits if not evaluation.right]
    write_package(render_package(first := _first_edits(trace.targets)), package)
    return {"matched": min(sum(target.share for target, _ in first), 1), "edits": len(edits), "refused": refused}


def _first_edits(targets: tuple[Target, ...]) -> list[tuple[Target, Candidate]]:
    """Of the outermost targets that the playbook matches."""
    found: list[tuple[Target, Candidate]] = []
    with _taping:
        for target in sorted(targets, key=lambda target: sum(map(target.lies_in, targets))):
            is_free = not any(target.overlaps(other) for other, _ in found)
            if is_free and (edit := rewrite_file(target.recording, "cpp", None)):
                found.append((target, edit.candidate))
    return found


def line(row: Row) -> str:
    if row["outcome"] == "crashed":
        return f"| {row['name']} | crashed |" + " |" * 7
    every, export = row["every_edit"], row["fast_model"]
    cells = (
        *(row["name"], row["outcome"], f"{row['speedup']:.2f}", f"{export['error']:.0e}" if export["error"] else "0"),
        *(f"{row['edits'] - len(row['refused'])} of {row['edits']}", f"{row['matched']:.0%}"),
        *(f"{every['left']:.0%} `{every['largest']}`", f"{every['served']}, {every['fallen_back']}"),
        f"{every['error']:.0e}" if every["error"] else "0",
    )
    return f"| {' | '.join(cells)} |"


def _read(file: Path) -> dict[str, Row]:
    return {row["name"]: row for row in map(json.loads, file.read_text().splitlines())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="By default, all that the results lack.")
    parser.add_argument("--out", type=Path, default=Path("unseen.jsonl"), help="A name's last row counts.")
    parser.add_argument("--jobs", type=int, default=1, help="Runs side by side, which share out the cores.")
    parser.add_argument("--iterations", default="4")
    parser.add_argument("--stock", default="none", help="The compiled stock mode to measure.")
    parser.add_argument("--keep", type=Path, help="Keep each run's store and package in this folder.")
    given = parser.parse_args()
    if unknown := [name for name in given.names if name not in ARCHITECTURES]:
        parser.error(f"There is no architecture {unknown[0]}. Choose from {', '.join(ARCHITECTURES)}.")
    options = ["--iterations", given.iterations, "--stock", given.stock]
    threads = max(len(os.sched_getaffinity(0)) // given.jobs, 1)
    torch.set_num_threads(1)

    def one(name: str) -> Row:
        with tempfile.TemporaryDirectory(dir=given.keep) as scratch:
            row = measure(name, folder := Path(scratch, "run"), options, threads)
            if given.keep:
                folder.rename(f"{scratch}-{name}")
            return row

    with given.out.open("a") as results, ThreadPoolExecutor(given.jobs) as pool:
        names = given.names or [name for name in ARCHITECTURES if name not in _read(given.out)]
        try:
            for done in as_completed([pool.submit(one, name) for name in names]):
                print(json.dumps(row := done.result()), file=results, flush=True)
                print(line(row), row.get("reason", ""), file=sys.stderr)
        finally:
            pool.shutdown(cancel_futures=True)
    rows = _read(given.out)
    print("| Architecture | Outcome | Gain | Error | Right | Matched | Left to torch | Served, not | Error |")
    print("| --- " * 9 + "|", *(line(rows[name]) for name in ARCHITECTURES if name in rows), sep="\n")
    return int(any(row["outcome"] not in (EXPORT, STOCK, NOISY) for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
