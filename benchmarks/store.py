"""Times reading a run of 5,000 candidates.

python -P benchmarks/store.py
"""

import random
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kernelgrove.core.types import Edit, Evaluation, Interval, Settings, Timing
from kernelgrove.search.playbook.library import with_kernels
from kernelgrove.search.review import Review
from kernelgrove.storage.store import Store

CANDIDATES = 5000


def fill(store: Store) -> str:
    run, draw = store.create_run(Settings("demo")).id, random.Random(0)
    one = Interval(1, 1, 1)
    evaluation = Evaluation("timed", "", timing=Timing(one), baseline=Timing(one), speedup=one)
    nodes: list[int] = []
    for number in range(CANDIDATES):
        candidate = with_kernels(f"from .kernels.rms_norm import rms_norm\n\nNUMBER = {number}\n")
        parent = draw.choice(nodes) if nodes else None
        nodes.append(store.add_node(run, "block", parent, Edit(candidate, "playbook", str(number), "")).id)
        store.set_evaluation(nodes[-1], evaluation, 0)
    return run


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        store = Store(Path(home))
        run = fill(store)
        readings: dict[str, Callable[[], object]] = {
            "open and list the runs": lambda: Store(Path(home)).runs(),
            "revision": partial(store.revision, run),
            "summaries": partial(store.summaries, run),
            "review": partial(Review, store, run),
            "nodes with their code": partial(store.nodes, run),
        }
        for name, read in readings.items():
            print(f"{name}: {1000 * min(timeit.repeat(read, number=1, repeat=5)):.0f} ms")
