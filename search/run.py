"""A run from start to end. Everything goes into the store as it happens, so any step can be taken up again."""

import sys
from contextlib import closing

from kernelgrove.core.errors import BadInput, KernelgroveError
from kernelgrove.core.types import Run, Trace
from kernelgrove.profiling.evaluate import Evaluator
from kernelgrove.profiling.workers import Workers
from kernelgrove.search.baselines import Baselines
from kernelgrove.search.describe import needs_reference
from kernelgrove.search.finish import finish
from kernelgrove.search.loop import search
from kernelgrove.search.own_kernel import plant_start
from kernelgrove.search.playbook.proposer import Playbook
from kernelgrove.search.profiles import Profiler
from kernelgrove.search.proposers.choose import choose_proposers
from kernelgrove.storage.store import Store

TRACE_SECONDS = 3600


def execute(store: Store, run_id: str) -> Run:
    """Does a run, or what is left of one, in this process. How it ended is in the store, also when this raises."""
    store.claim(run_id)
    try:
        with Workers(store.run_folder(run_id) / "scratch") as workers:
            _optimize(store, store.run(run_id), workers)
    except KeyboardInterrupt:
        store.set_status(run_id, "stopped")
        raise
    except Exception as error:
        told = isinstance(error, KernelgroveError)
        store.set_status(run_id, "failed", str(error) if told else f"{type(error).__name__}: {error}")
        raise
    return store.run(run_id)


def _optimize(store: Store, run: Run, workers: Workers) -> None:
    trace = store.trace(run.id) or _trace(store, run, workers)
    workers.use(trace.snapshot)
    if run.settings.start:
        plant_start(store, run, trace)
    evaluator = Evaluator(workers, trace.device, run.settings.sandbox)
    with closing(Baselines(store, run, trace, workers)) as baselines:
        baselines.start()
        store.set_status(run.id, "searching")
        with Profiler(store, trace, workers, run.settings.sandbox) as profiler:
            search(store, run, trace, choose_proposers(store, run, Playbook(workers)), evaluator, profiler)
        if store.requested(run.id) == "stop":
            store.set_status(run.id, "stopped")
            return
        store.set_status(run.id, "finishing")
        store.set_result(run.id, finish(store, run, trace, workers, evaluator, baselines))
    store.set_status(run.id, "done")


def _trace(store: Store, run: Run, workers: Workers) -> Trace:
    if needs_reference(run):
        raise BadInput(f"Nobody has approved this run's reference. Run `kernelgrove resume {run.id}` in a terminal.")
    store.set_status(run.id, "tracing", "Loading the model and finding where its time goes")
    job = "kernelgrove.profiling.trace:trace"
    trace = workers.run(job, Trace, run.settings, store.run_folder(run.id), timeout=TRACE_SECONDS)
    store.set_trace(run.id, trace)
    return trace


if __name__ == "__main__":
    execute(Store(), sys.argv[1])
