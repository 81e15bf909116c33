import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
from samples import GPU, Planted, timed

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.types import Evaluation
from kernelgrove.search.stations import station
from kernelgrove.storage.store import Store


class Card:
    """It has memory for one evaluation at a time, and three begin together."""

    def __init__(self, *_):
        self.together, self.calls, self.inside = threading.Barrier(3, timeout=30), [], set()

    def evaluate(self, target, candidate, trusted, thorough=False):
        self.inside.add(candidate.source)
        if is_first := candidate.source not in self.calls:
            self.together.wait()
        self.calls.append(candidate.source)
        is_crowded = is_first or len(self.inside) > 1 or candidate.source == "greedy"
        self.inside.remove(candidate.source)
        return Evaluation("error", "OutOfMemoryError: CUDA out of memory.") if is_crowded else timed(2)


@pytest.mark.parametrize("is_finalist", [False, True])
def test_only_a_candidate_that_runs_out_of_memory_alone_fails_for_it(is_finalist, monkeypatch):
    monkeypatch.setattr(station, "Baselines", mock.Mock())
    monkeypatch.setattr(station, "finish", lambda store, run, trace, workers, evaluator, baselines: evaluator)
    monkeypatch.setattr(station, "Workers", mock.Mock(**{"return_value.run.return_value": GPU}))
    monkeypatch.setattr(station, "Evaluator", Card)
    planted = Planted(Store(), device=GPU)
    with closing(station.Station(planted.store, planted.run)) as one, ThreadPoolExecutor(3) as threads:
        one.use(planted.trace)
        evaluate = partial(one.finish().evaluate, thorough=True) if is_finalist else one.evaluate
        found = threads.map(lambda code: evaluate("block", Candidate(code), trusted=True), ["a", "b", "greedy"])
        assert [evaluation.outcome for evaluation in found] == ["timed", "timed", "error"]
