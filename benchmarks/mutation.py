"""Plants faults in the playbook's Triton kernels, and counts those that the verifier and plain `allclose` catch.

    python -P benchmarks/mutation.py [--most N]

It needs no GPU: the kernels run in Triton's interpreter. A mutant counts if it builds, and if an independent
comparison with the right kernel shows other values or a stray memory access.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.types import Device, Snapshot, Target
from kernelgrove.profiling.evaluate import Evaluator
from kernelgrove.profiling.workers import WorkerFailed, Workers

ORACLE = "mutations.oracle"
SECONDS = 20


def ask(workers: Workers, job: str, *args: Any, on_failure: Any) -> Any:
    with workers.open(limited=True) as worker:
        try:
            return worker.call(f"{ORACLE}:{job}", Any, *args, worker.folder, timeout=SECONDS)
        except WorkerFailed:  # It hung, or a stray access ended the process.
            return on_failure


def measure(workers: Workers, most: int | None) -> None:
    workers.use(Snapshot("", (str(Path(__file__).parent),), libraries=("kernelgrove.search.playbook.library",)))
    problems = workers.run(f"{ORACLE}:targets", dict[str, tuple[Target, Candidate]], workers.scratch, timeout=300)
    evaluator = Evaluator(workers, Device("cpu", "", 1, 1), sandbox=False, timeout=SECONDS)
    refused = 0
    for name, (target, right) in problems.items():
        if not (evaluation := evaluator.evaluate(target, right, trusted=True, thorough=True)).right:
            refused += 1
            print(f"REFUSED the right {name}: {evaluation.reason}")
    names = sorted({file for _, right in problems.values() for file in right.kernels})
    mutants = workers.run(f"{ORACLE}:plant", list[tuple[str, str, str, str]], names, timeout=300)
    random.Random(0).shuffle(mutants)
    counts, set_aside = Counter[tuple[str, str]](), Counter[str]()
    for file, kind, place, text in mutants[:most]:
        for name, (_, right) in problems.items():
            if file in right.kernels:
                mutant = replace(right, kernels={**right.kernels, file: text})
                if (effect := ask(workers, "behaviour", name, right, mutant, on_failure="invalid")) != "same":
                    break
        if effect in ("same", "invalid"):
            set_aside[effect] += 1
            continue
        caught = not evaluator.evaluate(problems[name][0], mutant, trusted=True).right
        by_allclose = not ask(workers, "is_allclose", name, mutant, on_failure=False)
        print(f"{effect}, verifier {caught}, allclose {by_allclose}: {file}, {place}", file=sys.stderr)
        if not caught:
            print(f"MISSED in {name}: {file}, {place}")
        for row in (kind, f"all that change {effect}", "all"):
            counts.update({(row, "planted"): 1, (row, "verifier"): int(caught), (row, "allclose"): int(by_allclose)})
    print("| Fault | Planted | Verifier | `allclose` |\n| --- | --- | --- | --- |")
    for row in sorted({row for row, _ in counts}, key=lambda row: (row == "all", row.startswith("all"), row)):
        planted = counts[row, "planted"]
        found = (f"{counts[row, by]} ({counts[row, by] / planted:.1%})" for by in ("verifier", "allclose"))
        print(f"| {row} | {planted} | {' | '.join(found)} |")
    print(f"Set aside: {set_aside['same']} that change nothing, {set_aside['invalid']} that raise or hang.")
    print(f"Right kernels refused: {refused} of {len(problems)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--most", type=int, help="a seeded sample of this many mutants")
    with tempfile.TemporaryDirectory() as scratch, Workers(Path(scratch)) as workers:
        measure(workers, parser.parse_args().most)


if __name__ == "__main__":
    main()
