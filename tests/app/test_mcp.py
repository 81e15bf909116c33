import asyncio
import os
import sys

import pytest
from mcp import Client, StdioServerParameters
from samples import Planted
from slow_sum import BETTER, WRONG, traced_run
from toy_search import Judge, Offers, grow, in_background, speed, until

from kernelgrove.app.mcp import build
from kernelgrove.core.types import Settings
from kernelgrove.profiling.workers import Workers
from kernelgrove.search.agent import Desk
from kernelgrove.search.bandit import Patience
from kernelgrove.search.review import awaiting_approval, can_confine
from kernelgrove.search.winners import winners
from kernelgrove.storage.store import Store


def call(store, tool, **arguments):
    async def once():
        async with Client(build(store, Desk(store))) as client:
            return await client.call_tool(tool, arguments)

    return asyncio.run(once())


def test_an_agent_goes_from_the_brief_to_a_winner_over_stdio(tmp_path):
    store = Store()
    with Workers(tmp_path / "scratch") as workers:
        run, _ = traced_run(store, workers, tmp_path, sandbox=can_confine())
    store.set_status(run.id, "done")
    arguments = ["-P", "-c", "from kernelgrove.app.mcp import serve; serve()"]

    async def work():
        async with Client(
            StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
        ) as client:

            async def ask(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                assert not result.is_error, result.content
                return result.structured_content or result.content[0].text

            [listed] = (await ask("list_runs"))["result"]
            [target] = (await ask("list_targets", run=listed["id"]))["result"]
            assert "total + row * self.scale" in await ask("read_brief", run=run.id, target=target["name"])
            wrong = await ask("submit_edit", parent=target["root"], source=WRONG, title="Scan")
            assert wrong["evaluation"]["outcome"] == "wrong"
            brief = await ask("read_brief", run=run.id, target=target["name"], node=wrong["node"])
            assert wrong["evaluation"]["reason"] in brief
            better = await ask("submit_edit", parent=wrong["node"], source=BETTER, title="Scaled scan")
            assert better == await ask("read_verdict", node=better["node"])
            again = await ask("submit_edit", parent=target["root"], source=BETTER, title="Again")
            assert (again["node"], again["evaluation"]) == (better["node"], better["evaluation"])

    asyncio.run(work())
    [winner] = awaiting_approval(store, run.id, winners(store, run.id))
    assert (winner.edit.author, winner.edit.candidate.source) == ("agent", BETTER)


def test_a_run_that_is_searching_evaluates_the_edit_itself():
    planted, judge = Planted(Store(), sandbox=False), Judge(seconds=0.05)
    done = in_background(grow, planted, [Offers(forever=2)], judge, patience=Patience(free=10**6))
    until(lambda: judge.seen)
    report = call(planted.store, "submit_edit", parent=planted.root.id, source=speed(7), title="Mine")
    planted.store.request(planted.id, "stop")
    done.result(60)
    assert "7.00x" in report.structured_content["summary"]
    assert judge.trusted.count(False) == 1


def test_under_review_the_edit_of_an_agent_waits():
    planted = Planted(Store(), review="before-run")
    report = call(
        planted.store, "submit_edit", parent=planted.root.id, source=speed(7), title="Mine"
    ).structured_content
    assert "waits for a person" in report["summary"]
    assert planted.store.node(report["node"]).evaluation is None


@pytest.mark.parametrize(
    ("tool", "arguments", "message"),
    [
        ("list_targets", {"run": "nothing"}, "no run"),
        ("list_targets", {"run": "UNTRACED"}, "not been traced"),
        ("read_brief", {"run": "RUN", "target": "other"}, "It has block"),
        ("read_brief", {"run": "RUN", "target": "block", "node": 99}, "not in the tree"),
        ("read_verdict", {"node": 99}, "no node 99"),
        ("submit_edit", {"parent": 1, "source": "A = 1", "title": "", "kernels": {"../a.py": ""}}, "cannot name"),
    ],
)
def test_bad_input_gets_its_reason(tool, arguments, message):
    store = Store()
    runs = {"RUN": Planted(store).id, "UNTRACED": store.create_run(Settings("demo")).id}
    named = {"run": runs.get(arguments["run"], arguments["run"])} if "run" in arguments else {}
    result = call(store, tool, **arguments | named)
    assert result.is_error
    assert message in result.content[0].text
