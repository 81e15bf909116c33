from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import pytest
from samples import GPU

from kernelgrove.profiling.evaluation.examination import Examination
from kernelgrove.profiling.workers import WorkerFailed


def finding_after(outcome):
    def call(*_, timeout):
        raise WorkerFailed(outcome, "It ended.")

    class Worker(nullcontext):
        folder = None

    examination = Examination(None, GPU, None, None, 60, thorough=True)
    with ExitStack() as stack:
        return examination._sanitizing(lambda: (Worker(SimpleNamespace(call=call)), None), stack)()


@pytest.mark.parametrize(("outcome", "said"), [("timeout", "ran out of time"), ("error", "failed (It ended.)")])
def test_a_sanitizer_that_stalls_or_fails_refuses_nothing_and_says_so(outcome, said):
    finding = finding_after(outcome)
    assert not finding.fault and said in finding.skipped
