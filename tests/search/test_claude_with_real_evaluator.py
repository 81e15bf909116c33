from messages_server import MessagesServer, code, idea, task
from slow_sum import BETTER, RIGHT, WRONG, traced_run

from kernelgrove.profiling.evaluate import Evaluator
from kernelgrove.profiling.workers import Workers
from kernelgrove.search.loop import search
from kernelgrove.search.playbook.proposer import Playbook
from kernelgrove.search.proposers.choose import choose_proposers
from kernelgrove.search.review import awaiting_approval, can_confine
from kernelgrove.search.winners import winners
from kernelgrove.storage.store import Store


def test_a_wrong_kernel_its_repair_and_a_better_kernel_make_that_tree_in_the_store(tmp_path, monkeypatch):
    store = Store()
    (store.home / "claude.toml").write_text("parallel = 1")
    with MessagesServer() as server, Workers(tmp_path / "scratch") as workers:
        server.point_at(monkeypatch)
        server.script = [idea("Scale once"), code(WRONG), code(RIGHT), idea("One scan"), code(BETTER)]
        run, trace = traced_run(store, workers, tmp_path, proposers=("claude",), iterations=3, sandbox=can_confine())
        evaluator = Evaluator(workers, trace.device, run.settings.sandbox)
        search(store, run, trace, choose_proposers(store, run, Playbook(workers)), evaluator)

    root, wrong, repaired, better = Store().nodes(run.id)
    assert [node.parent for node in (wrong, repaired, better)] == [root.id, wrong.id, repaired.id]
    assert [node.evaluation.outcome for node in (root, wrong, repaired, better)] == ["timed", "wrong", "timed", "timed"]
    assert [node.edit.candidate.source for node in (wrong, repaired, better)] == [WRONG, RIGHT, BETTER]
    assert wrong.evaluation.reason in task(server.requests[2])
    assert 0 == wrong.reward <= repaired.reward < better.reward
    assert awaiting_approval(store, run.id, winners(store, run.id)) == [better]
    assert "0.1234" not in repr(server.requests)
