"""A run from start to end. Everything goes into the store as it happens, so any step can be taken up again."""

import sys

from kernelgrove.core.errors import BadInput, KernelgroveError
from kernelgrove.core.types import Run, Trace
from kernelgrove.search.describe import needs_reference
from kernelgrove.search.loop import search
from kernelgrove.search.own_kernel import plant_start
from kernelgrove.search.playbook.fitter import Fitter
from kernelgrove.search.playbook.proposer import Playbook
from kernelgrove.search.profiles import Profiler
from kernelgrove.search.proposers.choose import choose_proposers
from kernelgrove.search.stations.choose import open_pool
from kernelgrove.search.stations.pool import Pool
from kernelgrove.storage.store import Store


def execute(store: Store, run_id: str) -> Run:
    """Does a run, or what is left of one, in this process. How it ended is in the store, also when this raises."""
    store.claim(run_id)
    try:
        if needs_reference(run := store.run(run_id)):
            raise BadInput(
                f"Nobody has approved this run's reference. Run `kernelgrove resume {run.id}` in a terminal."
            )
        with open_pool(store, run) as pool:
            _optimize(store, run, pool)
    except KeyboardInterrupt:
        store.set_status(run_id, "stopped")
        raise
    except Exception as error:
        told = isinstance(error, KernelgroveError)
        store.set_status(run_id, "failed", str(error) if told else f"{type(error).__name__}: {error}")
        raise
    return store.run(run_id)


def _optimize(store: Store, run: Run, pool: Pool) -> None:
    trace = store.trace(run.id) or _trace(store, run, pool)
    if run.settings.start:
        plant_start(store, run, trace)
    pool.start_baselines()
    store.set_status(run.id, "searching")
    with Profiler(store, run, trace, pool) as profiler:
        fitter = Fitter(pool)
        proposers = choose_proposers(store, run, Playbook(pool, fitter), fitter)
        search(store, run, trace, proposers, pool, profiler, devices=pool.devices)
    if store.requested(run.id) == "stop":
        store.set_status(run.id, "stopped")
        return
    store.set_status(run.id, "finishing")
    store.set_result(run.id, pool.finish())
    store.set_status(run.id, "done")


def _trace(store: Store, run: Run, pool: Pool) -> Trace:
    store.set_status(run.id, "tracing", "Loading the model and finding where its time goes")
    store.set_trace(run.id, trace := pool.trace())
    pool.use(trace)
    return trace


if __name__ == "__main__":
    execute(Store(), sys.argv[1])
