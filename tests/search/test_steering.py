import pytest
from samples import Planted, timed
from workbench import finish

from kernelgrove.search import launch
from kernelgrove.search.review import Review
from kernelgrove.search.steering import catch_up, outdated, steer
from kernelgrove.search.submit import submit
from kernelgrove.storage.store import Store


@pytest.fixture
def run():
    run = Planted(Store())
    run.loser, run.winner = (run.add(run.root, speed, timed(speed), "claude") for speed in (2, 3))
    return finish(run)


@pytest.fixture
def resumed(monkeypatch):
    calls = []
    monkeypatch.setattr(launch, "resume", lambda store, run: calls.append(run))
    return calls


@pytest.mark.parametrize(
    ("whom", "action", "again"),
    [
        ("winner", "approve", False),
        ("loser", "reject", False),
        ("winner", "reject", True),
        ("root", "prune", True),
        ("loser", "pin", True),
    ],
)
def test_a_finished_run_is_finished_again_only_when_its_plan_may_change(run, resumed, whom, action, again):
    steer(run.store, getattr(run, whom).id, action, "someone")
    assert resumed == [run.id] * again


def test_a_persons_edit_outdates_the_result_but_a_stopped_run_stays_stopped(run, resumed):
    submit(run.store, run.root.id, "def forward(self, x): ...", {}, author="user", by="someone", title="")
    run.store.set_status(run.id, "stopped")
    catch_up(run.store, run.id)
    assert not resumed and "not evaluated" in outdated(run.store.run(run.id), Review(run.store, run.id))
