import math
import os
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from hypothesis import given
from hypothesis import strategies as st
from samples import GPU, Planted, edit, target, timed
from sqlalchemy import event
from sqlmodel import SQLModel

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.errors import BadInput, KernelgroveError
from kernelgrove.core.types import Evaluation, Interval, Measurement, Plan, Result, Settings, Timing, Verdict
from kernelgrove.storage import database, liveness
from kernelgrove.storage.records import AlreadyDecided
from kernelgrove.storage.store import Store


@pytest.fixture
def store():
    return Store()


def python(code, *arguments, **options):
    prelude = "import sys; from kernelgrove.storage.store import Store; store = Store(); "
    return subprocess.Popen([sys.executable, "-P", "-c", prelude + code, *arguments], text=True, **options)


def size(store):
    return sum(file.stat().st_size for file in store.home.rglob("*") if file.is_file())


def test_the_migrations_make_exactly_the_tables(store):
    with store._database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), SQLModel.metadata) == []
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
    assert ScriptDirectory(database.MIGRATIONS).get_current_head() == database.REVISION


def test_a_store_from_a_newer_version_is_refused_unchanged(store):
    store._database.engine.dispose()
    file = store.home / "kernelgrove.db"
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript("UPDATE alembic_version SET version_num = '9999'")
    before = file.read_bytes()
    with pytest.raises(KernelgroveError, match="newer Kernelgrove"):
        Store()
    assert file.read_bytes() == before


def test_a_file_that_is_no_database_is_refused_unchanged(tmp_path):
    (tmp_path / "kernelgrove.db").write_text("notes " * 100)
    with pytest.raises(KernelgroveError, match="not a database"):
        Store(tmp_path)
    assert (tmp_path / "kernelgrove.db").read_text() == "notes " * 100


def test_the_home_may_have_any_name_and_is_private(tmp_path):
    store = Store(tmp_path / "50% é ?#")
    assert store.run(store.create_run(Settings("demo")).id).settings == Settings("demo")
    assert store.home.stat().st_mode & 0o077 == 0


def test_opening_a_store_imports_neither_alembic_nor_torch(store):
    assert python("store.runs(); sys.exit(bool({'alembic', 'torch'} & set(sys.modules)))").wait() == 0


def test_a_run_comes_back_as_it_went_in(store):
    planted = Planted(store, minutes=2, proposers=("playbook",))
    timing = Timing(Interval(2, 1, 3))
    result = Result(Plan((1,)), "default", timing, timing, timing, Interval(1, 1, 1), Verdict(True, "Right."))
    store.set_measurement(planted.id, Measurement("eager", missing="Not yet."))
    store.set_measurement(planted.id, Measurement("eager", timing))
    store.set_result(planted.id, result)
    planted.add(planted.root, "judged", timed(2))
    planted.add(planted.root, "waiting")
    run = Store().run(planted.id[:5])
    assert (run.settings, run.result, run.device) == (planted.run.settings, result, planted.trace.device)
    assert run.candidates == 1
    assert store.trace(run.id) == planted.trace
    assert store.measurements(run.id) == (Measurement("eager", timing),)


@pytest.mark.parametrize("name", ["", "%", "_", "../..", "nothing"])
def test_an_unknown_run_is_bad_input(store, name):
    Planted(store)
    for method in (store.run, store.run_folder, store.delete_run):
        with pytest.raises(BadInput, match="no run"):
            method(name)


def test_a_prefix_of_two_runs_is_bad_input(store):
    firsts = [store.create_run(Settings("demo")).id[0] for _ in range(17)]
    with pytest.raises(BadInput, match="more of the id"):
        store.run(max(firsts, key=firsts.count))


def test_any_text_survives_in_an_edit(store):
    planted = Planted(store)

    @given(st.text(st.characters(exclude_categories=())))
    def survives(text):
        made = edit(Candidate(text, {"a.py": text + "a"}), title="t", prompt=text, reply="r" + text, recipe=("sdpa",))
        node = store.add_node(planted.id, "block", planted.root.id, made)
        assert store.node(node.id) == node

    survives()


def test_an_infinite_error_survives(store):
    planted = Planted(store)
    evaluation = Evaluation("wrong", "Overflow.", verdict=Verdict(False, "Overflow.", math.inf))
    assert planted.add(planted.root, "a", evaluation).evaluation == evaluation


def test_summaries_agree_with_nodes(store):
    planted = Planted(store, target("a"), target("b"))
    node = planted.add(planted.roots["b"], "fast", timed(2), reward=0.3)
    root, summary = store.summaries(planted.id, "b")
    assert (summary.id, summary.parent, summary.digest) == (node.id, root.id, node.edit.candidate.digest)
    assert (summary.speedup, summary.ms, summary.reward) == (node.evaluation.speedup, 5, 0.3)
    assert store.nodes(planted.id, after=root.id) == [node]


def test_a_parent_must_be_in_the_same_tree(store):
    planted = Planted(store, target("a"), target("b"))
    with pytest.raises(BadInput, match="not in the tree"):
        store.add_node(planted.id, "a", planted.roots["b"].id, edit("x"))


def test_a_kernel_is_stored_once_and_deleting_a_run_frees_everything(store):
    kept, planted = Planted(store), Planted(store)
    kernel = os.urandom(3_000_000).hex()
    for setting in range(5):
        node = planted.add(planted.root, Candidate(f"N = {setting}", {"big.py": kernel}))
    store.attach(node.id, "profile", "text")
    (store.run_folder(planted.id) / "weights").write_bytes(bytes(1000))
    store._database.engine.dispose()
    assert 3_000_000 < size(store) < 5_000_000
    with pytest.raises(BadInput, match="still going"):
        store.delete_run(planted.id)
    store.set_status(planted.id, "done")
    store.delete_run(planted.id)
    assert size(store) < 500_000
    assert not (store.home / "runs" / planted.id).exists()
    assert [run.id for run in store.runs()] == [kept.id]
    assert store.nodes(kept.id) == [kept.root]


def test_of_many_tabs_only_one_decides_an_edit(store):
    planted = Planted(store)
    node = planted.add(planted.root, "a")

    def decide(tab):
        try:
            return Store().decide(node.id, ("approve", "reject")[tab % 2], f"tab {tab}")
        except AlreadyDecided:
            return None

    with ThreadPoolExecutor(8) as pool:
        made = [decision for decision in pool.map(decide, range(8)) if decision]
    assert len(made) == 1
    assert store.decisions(planted.id) == made
    assert made[0].digest == node.edit.candidate.digest


def test_decisions_that_make_no_sense_are_refused(store):
    planted = Planted(store)
    wrong = planted.add(planted.root, "a", Evaluation("wrong", "No."))
    for node, action in [(wrong.id, "pin"), (wrong.id, "hint"), (planted.root.id, "reject"), (10**30, "approve")]:
        with pytest.raises(BadInput):
            store.decide(node, action, "me")
    assert store.decisions(planted.id) == []


def test_a_killed_run_reads_as_interrupted_and_can_be_claimed(store):
    run = store.create_run(Settings("demo")).id
    code = "store.set_status(sys.argv[1], 'searching'); print(flush=True); input()"
    with python(code, run, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        store.request(run, "pause")
        assert store.run(run).status == "searching"
        with pytest.raises(BadInput, match="another process"):
            store.claim(run)
        process.kill()
    assert store.run(run).status == "interrupted"
    store.claim(run)
    assert (store.run(run).status, store.requested(run)) == ("starting", None)


def test_a_run_that_never_started_reads_as_interrupted(store, monkeypatch):
    run = store.create_run(Settings("demo")).id
    assert store.run(run).status == "starting"
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 0)
    assert store.run(run).status == "interrupted"


def test_a_run_in_a_container_is_known_by_its_heartbeat(store, monkeypatch):
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 2)
    run = store.create_run(Settings("demo")).id
    code = (
        "import socket; socket.gethostname = lambda: 'container'; "
        "from kernelgrove.storage import liveness; liveness.SILENCE_SECONDS = 0.2; "
        "store.claim(sys.argv[1]); store.set_status(sys.argv[1], 'finishing'); print(flush=True); input()"
    )
    with python(code, run, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(2.1)
        assert store.run(run).status == "finishing"
        process.kill()
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 0)
    assert store.run(run).status == "interrupted"


def test_a_stop_stands_until_the_run_has_ended(store):
    run = store.create_run(Settings("demo")).id
    store.request(run, "stop")
    store.claim(run)
    store.request(run, "resume")
    store.set_status(run, "searching")
    assert store.requested(run) == "stop"
    store.set_status(run, "stopped")
    assert store.requested(run) is None


def test_processes_can_create_and_fill_one_store_at_once():
    code = (
        "from kernelgrove.core.types import Settings; run = store.create_run(Settings('demo')).id; "
        "[store.log(run, str(i)) for i in range(50)]"
    )
    assert [process.wait() for process in [python(code) for _ in range(3)]] == [0, 0, 0]
    store = Store()
    assert [len(store.events(run.id)) for run in store.runs()] == [50, 50, 50]
    run = store.runs()[0].id
    assert [event.text for event in store.events(run, after=store.events(run)[-2].id)] == ["49"]


def test_a_full_disk_is_a_clear_error_and_loses_nothing(store):
    planted = Planted(store)
    engine = store._database.engine
    engine.dispose()
    event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA max_page_count = 1"))
    with pytest.raises(KernelgroveError, match="disk is full"):
        planted.add(planted.root, os.urandom(100_000).hex())
    assert Store().nodes(planted.id) == [planted.root]


def test_a_target_in_a_training_step_is_unlike_the_same_one_outside(store):
    Planted(store, target("a"))
    assert not store.like_targets(Planted(store, replace(target("a"), guards={"training": {}})).id, "a")


def test_like_targets_share_their_source_and_their_card(store):
    first = Planted(store, target("a", source="same"), target("b"))
    Planted(store, target("a", source="same"), device=GPU)
    second = Planted(store, target("renamed", source="same"))
    assert store.like_targets(second.id, "renamed") == [(first.id, "a")]


def test_the_cap_counts_calls_in_flight(store):
    run = Planted(store).id
    first = store.open_call(run, 1, "plan", most=0.6, cap=1)
    assert store.open_call(run, 1, "plan", most=0.6, cap=1) is None
    store.close_call(first, 0.1, prompt="question", reply="answer")
    assert store.open_call(run, 1, "plan", most=0.6, cap=1) is not None
    assert store.run(run).cost == 0.1
    assert [(reply.prompt, reply.text) for reply in store.replies(run)] == [("question", "answer")]
