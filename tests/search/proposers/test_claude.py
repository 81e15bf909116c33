import itertools
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from messages_server import KEY, Fails, MessagesServer, Says, code, idea, task
from samples import GPU, Planted, target, timed
from toy_search import Judge, Offers, grow, in_background, log_of, recorded, speed, until

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.errors import BadInput
from kernelgrove.core.types import Evaluation, Settings
from kernelgrove.search import loop
from kernelgrove.search.bandit import Patience
from kernelgrove.search.profiles import PROFILE
from kernelgrove.search.proposers.choose import choose_proposers, proposer_names
from kernelgrove.search.proposers.claude import client
from kernelgrove.search.proposers.claude.options import load_options
from kernelgrove.search.proposers.claude.replies import Idea, parse
from kernelgrove.storage.encoding import encode
from kernelgrove.storage.store import Store

CALL = 0.03
"""What the server's thousand tokens in and thousand out cost."""


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(loop, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(client, "PAUSE_SECONDS", 0)
    with MessagesServer() as server:
        server.point_at(monkeypatch)
        yield server


def plant(*targets, options="parallel = 1", **settings):
    store = Store()
    (store.home / "claude.toml").write_text(options)
    return Planted(store, *targets, **settings)


def run(planted, playbook=None, judge=None, **options):
    return grow(planted, choose_proposers(planted.store, planted.run, playbook or Offers()), judge, **options)


def written(planted):
    return [node for node in planted.store.nodes(planted.id) if node.edit.author == "claude"]


def endless(**options):
    numbers = itertools.count()

    def reply(request):
        plans = "plan one edit" in task(request)
        return idea("An idea", **options) if plans else code(speed(2, next(numbers)), **options)

    return reply


def test_a_request_streams_caches_its_prefix_and_tells_the_whole_brief(server):
    earlier = plant()
    earlier.add(earlier.root, "lost", timed(0.5), "claude", title="A slow loop")
    planted = plant(iterations=3)
    start = planted.add(planted.root, Candidate(speed(2, "{{ 7 * 7 }}")), timed(2), reward=0.3, title="Start")
    refused = planted.add(start, "refused", timed(1.5), "agent", title="Lookup table")
    planted.store.decide(refused.id, "reject", "me", "No tables.")
    planted.store.decide(planted.root.id, "hint", "me", "The batch is always one.")
    planted.store.attach(planted.root.id, "order 1", "")
    usage = {"input_tokens": 1000, "cache_creation_input_tokens": 4000, "cache_read_input_tokens": 10000}
    server.script = [idea("Fuse it", "One pass over x.", usage=usage), code(speed(3))]
    judge = run(planted)
    plan, implementation = server.requests
    assert (plan["stream"], plan["thinking"], plan["model"]) == (True, {"type": "adaptive"}, "claude-opus-5-6")
    assert plan["output_config"]["format"]["schema"]["required"] == ["title", "plan"]
    prefixes = [(request["system"][0], request["messages"][0]["content"][0]) for request in server.requests]
    assert prefixes[0] == prefixes[1]
    assert all(block["cache_control"] == {"type": "ephemeral"} for block in prefixes[0])
    [node] = written(planted)
    told = [planted.trace.targets[0].source, "x: float32[4, 8]", "Some processor", "rms_norm_cpu", "{{ 7 * 7 }}"]
    told += ["1. Start", "Lookup table", "No tables.", "The batch is always one.", "Lost: A slow loop"]
    assert [words for words in told if words not in node.edit.prompt] == []
    assert "One pass over x." in task(implementation)
    assert task(plan) in node.edit.prompt
    assert (node.parent, node.edit.title, judge.trusted) == (start.id, "Fuse it", [False])
    assert node.edit.cost == planted.store.run(planted.id).cost == pytest.approx(2 * CALL + 0.025 + 0.005)


def test_a_failure_is_repaired_from_its_plan_but_only_twice(server):
    planted = plant(iterations=4)
    server.script = [idea("Scan", "Turn the loop into a scan."), *(code(f"wrong = {n}") for n in range(3))]
    server.script += [idea("Another"), code(speed(2))]
    run(planted)
    first, second, third, fresh = written(planted)
    assert [node.parent for node in (second, third, fresh)] == [first.id, second.id, planted.root.id]
    assert third.edit.title == "Repair: Scan"
    assert all(
        words in task(server.requests[3]) for words in ("Turn the loop into a scan.", "Row 3 is off", "wrong = 1")
    )


def test_calls_run_in_parallel_and_siblings_take_different_strategies(server):
    planted, gate = plant(options="", iterations=3), threading.Event()
    server.otherwise = endless(after=gate)
    done = in_background(run, planted)
    until(lambda: len(server.requests) == 3)
    gate.set()
    done.result(60)
    assert len({task(request).partition("Strategy: ")[2].partition("\n")[0] for request in server.requests[:3]}) == 3
    assert [node.parent for node in written(planted)] == [planted.root.id] * 3


def test_evaluations_go_on_while_a_call_is_in_flight(server):
    planted, gate = plant(iterations=5), threading.Event()
    server.otherwise = endless(after=gate)
    done = in_background(run, planted, Offers(forever=2))
    until(lambda: server.requests and planted.store.run(planted.id).candidates == 4)
    gate.set()
    done.result(60)
    assert len(written(planted)) == 1


def test_a_spilling_child_gets_no_reward_and_the_prompts_below_it_name_the_spills(server):
    planted = plant(device=GPU, iterations=2)

    class Profiler:
        def request(self, node, *, trusted, then):
            planted.store.attach(
                node.id, PROFILE, encode(recorded("matmul_spills" if "3x" in node.edit.reply else "matmul"))
            )
            then(node)

    server.script = [idea("Big tiles"), code(speed(3)), idea("Small tiles"), code(speed(4))]
    run(planted, profiler=Profiler(), patience=Patience(free=0, paid=8))
    spilling, relieved = written(planted)
    assert (spilling.reward, relieved.parent) == (0, spilling.id)
    assert relieved.reward > 0.5
    assert "matmul_spills spills registers" in task(server.requests[2])
    assert "Strategy: Divide the work differently" in task(server.requests[2])


def test_the_cap_counts_calls_in_flight(server):
    planted, gate = plant(options="", max_cost=2), threading.Event()
    server.otherwise = endless(after=gate, output_tokens=12000)
    done = in_background(run, planted, patience=Patience(free=1, paid=100))
    until(lambda: server.requests)
    assert not gate.wait(0.5)
    assert len(server.requests) == 1
    gate.set()
    done.result(60)
    assert written(planted)
    assert 0.5 < planted.store.run(planted.id).cost <= 2
    assert log_of(planted).count("pass the cap of 2.00 USD") == 1


def test_an_unknown_price_does_not_switch_the_cap_off_and_a_price_can_be_set(server):
    server.otherwise = endless()
    unpriced = plant(model="local", max_cost=1)
    run(unpriced)
    assert (server.requests, "local has no price" in log_of(unpriced)) == ([], True)
    options = 'thinking = false\neffort = ""\nprices.local = { input = 0, output = 0 }'
    priced = plant(options=options, model="local", max_cost=0, iterations=1)
    run(priced)
    assert len(written(priced)) == 1
    assert "thinking" not in server.requests[0]
    assert "effort" not in server.requests[0]["output_config"]


def test_a_bad_key_stops_claude_at_once_and_the_playbook_goes_on(server):
    planted = plant()
    server.otherwise = lambda request: Fails(401, "authentication_error", f"invalid key {KEY}")
    judge = run(planted, Offers(block=[speed(2), speed(3)]))
    assert (len(server.requests), len(judge.seen)) == (1, 2)
    assert log_of(planted).count("the key was refused. Check ANTHROPIC_API_KEY") == 1


@pytest.mark.parametrize("pasted", [f"{KEY[:20]}\n{KEY[20:]}", f"\u201c{KEY}\u201d"])
def test_a_key_that_was_pasted_badly_is_never_quoted(server, monkeypatch, pasted):
    monkeypatch.setenv("ANTHROPIC_API_KEY", pasted)
    planted = plant()
    assert len(run(planted, Offers(block=[speed(2)])).seen) == 1
    assert (server.requests, "Paste it again" in log_of(planted)) == ([], True)
    assert KEY[:20] not in log_of(planted)


def test_the_key_reaches_neither_a_prompt_nor_the_store(server, capfd):
    planted = plant(iterations=1)
    planted.trace = replace(planted.trace, targets=(target(source=f"key = {KEY!r}"),))
    server.script = [Fails(400, "invalid_request_error", f"bad header {KEY}"), idea(KEY), code(speed(2, KEY))]
    run(planted)
    assert KEY in server.keys[0]
    assert "bad header [key]" in log_of(planted)
    kept = [
        log_of(planted),
        written(planted)[0],
        planted.store.replies(planted.id),
        server.requests,
        capfd.readouterr(),
    ]
    assert KEY not in repr(kept)


@pytest.mark.parametrize(
    "trouble",
    [
        Fails(429, "rate_limit_error"),
        Fails(529, "overloaded_error"),
        Fails(500),
        idea("Cut", ending="closed"),
        idea("Cut", ending="broken"),
        idea("Cut", ending="overloaded"),
    ],
    ids=["rate limit", "overload", "server error", "stream closed", "connection lost", "overload in mid-stream"],
)
def test_passing_trouble_is_retried_and_the_plan_is_not_bought_again(server, trouble):
    planted = plant(iterations=1)
    server.script = [idea("Fuse it"), trouble, trouble, code(speed(2))]
    run(planted)
    assert [node.edit.title for node in written(planted)] == ["Fuse it"]
    assert len(server.requests) == 4


@pytest.mark.parametrize("trouble", [Fails(429, "rate_limit_error", "Slow down"), idea("Cut", ending="closed")])
def test_lasting_trouble_ends_claude_and_not_the_run(server, trouble):
    targets = [target(name, share=0.3) for name in ("block", "second", "third")]
    planted = plant(*targets, options="parallel = 1\nretries = 1", max_cost=100)
    server.otherwise = lambda request: trouble
    assert len(run(planted, Offers(block=[speed(2)])).seen) == 1
    assert "Claude has stopped: 6 calls in a row failed" in log_of(planted)


def test_a_plan_outlives_a_call_for_its_code_that_failed(server):
    planted = plant(options="parallel = 1\nretries = 0", iterations=1)
    server.script = [idea("Fuse it"), Fails(529, "overloaded_error"), code(speed(2))]
    run(planted)
    assert [node.edit.title for node in written(planted)] == ["Fuse it"]


def test_the_folders_in_an_error_are_not_sent(server):
    planted = plant(iterations=2)
    error = '/home/ana lopez/.local/runs/1/kernels/scan.cpp:3:1: error: a / b/c.h\n  File "/home/ana/k.py", line 2'
    server.otherwise = endless()
    run(planted, judge=Judge(lambda candidate: Evaluation("error", error)))
    assert 'error: scan.cpp:3:1: error: a / b/c.h\n  File "k.py", line 2' in task(server.requests[2])


def test_a_cut_stream_keeps_its_allowance_against_the_cap(server):
    planted = plant(max_cost=2)
    server.otherwise = lambda request: idea("Cut", ending="closed")
    run(planted)
    assert len(server.requests) < 5
    assert "pass the cap" in log_of(planted)


def test_a_refusal_is_shown_with_its_category_and_not_worked_round(server):
    planted = plant(iterations=1)
    refusal = Says("", "refusal", {"type": "refusal", "category": "frontier_llm", "explanation": "Not this."})
    server.script = [idea("Refused"), refusal]
    server.otherwise = endless()
    assert len(run(planted, Offers(block=[])).seen) == 0
    assert "refused the request: frontier_llm. Not this." in log_of(planted)
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (Says('{"source": "def', "max_tokens"), "limit of tokens"),
        (Says("", "schema_enforcement_failed"), "schema_enforcement_failed"),
        (Says("Here is my kernel."), "no JSON object"),
        (Says('{"source": 3}'), "fields asked for"),
        (code(speed(9), {"../../escape.py": ""}), "cannot name a kernel file"),
    ],
)
def test_a_reply_that_is_no_candidate_is_asked_for_once_more(server, reply, told):
    planted = plant(iterations=1)
    fenced = Says(f"Certainly {{ok}}:\n```json\n{code(speed(2), {'mine.py': 'A = 1'}).text}\n```")
    server.script = [idea("Fuse it"), reply, fenced]
    run(planted)
    [node] = written(planted)
    assert told in task(server.requests[2])
    assert node.edit.candidate == Candidate(speed(2), {"mine.py": "A = 1"})
    assert node.edit.cost == pytest.approx(3 * CALL)


@given(st.text(), st.text(), st.text(st.sampled_from("ab {}[]\n`")))
def test_a_reply_is_found_among_any_words(title, plan, words):
    assert parse(Idea, f"{words} {idea(title, plan).text} {words}") == Idea(title=title, plan=plan)


def test_a_hint_gets_an_edit_of_its_node_even_after_the_search_has_ended(server):
    planted = plant(iterations=2)
    planted.add(planted.root, "fast", timed(5), reward=0.8)
    slow = planted.add(planted.root, "slow", timed(1.1))
    planted.store.decide(slow.id, "hint", "me", "Use tiles of 64.")
    server.otherwise = endless()
    run(planted)
    [node] = written(planted)
    assert (node.parent, node.evaluation.outcome) == (slow.id, "timed")
    assert "Use tiles of 64." in task(server.requests[0])


def test_a_reply_that_arrived_is_not_paid_for_again(server, monkeypatch):
    planted = plant(iterations=1)
    server.script = [idea("Fuse it"), code(speed(2))]
    with monkeypatch.context() as patch:
        patch.setattr(Store, "add_node", lambda *_, **__: sys.exit())
        with pytest.raises(SystemExit):
            run(planted)
    run(planted)
    assert [(node.edit.title, node.edit.cost) for node in written(planted)] == [("Fuse it", pytest.approx(2 * CALL))]
    assert len(server.requests) == 2


def test_ctrl_c_does_not_wait_for_a_call_and_its_plan_is_kept(server):
    planted, never = plant(iterations=1), threading.Event()
    server.script = [idea("Fuse it"), code(speed(9), after=never), code(speed(2))]
    program = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); sys.path[:0] = sys.argv[2:]\n"
        "from toy_search import Judge, Offers, search\n"
        "from kernelgrove.search.proposers.choose import choose_proposers\n"
        "from kernelgrove.storage.store import Store\n"
        "store = Store(); run = store.run(sys.argv[1])\n"
        "search(store, run, store.trace(run.id), choose_proposers(store, run, Offers()), Judge())"
    )
    command = [sys.executable, "-P", "-c", program, planted.id, *sys.path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            until(lambda: len(server.requests) == 2)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == -signal.SIGINT
        finally:
            process.kill()
            never.set()
    assert planted.store.run(planted.id).status == "interrupted"
    run(planted)
    assert [node.edit.title for node in written(planted)] == ["Fuse it"]
    assert len(server.requests) == 3


def test_claude_takes_part_only_with_credentials(monkeypatch):
    for name in ("ANTHROPIC_PROFILE", "ANTHROPIC_FEDERATION_RULE_ID"):
        monkeypatch.delenv(name, raising=False)
    assert proposer_names(Settings("demo")) == ("playbook",)
    for name, message in [("claude", "needs credentials"), ("oracle", "no proposer 'oracle'")]:
        with pytest.raises(BadInput, match=message):
            proposer_names(Settings("demo", proposers=(name,)))
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    assert proposer_names(Settings("demo")) == ("playbook", "claude")
    assert proposer_names(Settings("demo", proposers=("playbook",))) == ("playbook",)


@pytest.mark.parametrize("text", ["parallel = 0", "paralel = 2", "parallel", "prices.a = { input = nan, output = 1 }"])
def test_options_that_are_not_valid_are_bad_input(tmp_path, text):
    (tmp_path / "claude.toml").write_text(text)
    with pytest.raises(BadInput, match=r"claude\.toml"):
        load_options(tmp_path)
