"""The pages in Chromium, over made-up runs that these tests move by hand."""

import json
import re

import pytest
from messages_server import KEY, MessagesServer, Says
from playwright.sync_api import expect
from samples import Planted, target, timed
from workbench import PAGES, click, finish, go_to, made_up, serving, visit

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.types import Evaluation
from kernelgrove.storage.store import Store

MARKUP = '![a](/planted.png) <img src="/planted.png"> <a href="/planted">a</a> **bold**'


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="module")
def claude():
    with MessagesServer() as server:
        yield server


@pytest.fixture(scope="module")
def served(store, claude):
    direct = dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1")
    with serving(store.home, ANTHROPIC_API_KEY=KEY, ANTHROPIC_BASE_URL=claude.url, **direct) as served:
        yield served


@pytest.fixture
def going(store):
    run = Planted(store, review="before-run")
    store.set_status(run.id, "searching")
    return run


def test_an_unknown_run_is_named_as_such(tab, served):
    visit(tab, served, "overview?run=nothing")
    expect(tab.get_by_text("There is no such run")).to_be_visible()


def test_a_models_words_stay_text_the_key_stays_out_and_nobody_is_contacted(tab, served, store):
    run = Planted(store, target("block", paths=(MARKUP,)))
    said = {"title": MARKUP, "reason": MARKUP, "prompt": MARKUP, "reply": MARKUP}
    node = run.add(run.root, Candidate(f"# {MARKUP}\n"), timed(2), "claude", **said)
    failed = run.add(node, Candidate("a\nb\n"), Evaluation("error", f"{MARKUP} (block.py, line 2)"), "claude", **said)
    store.decide(node.id, "hint", MARKUP, MARKUP)
    store.set_status(finish(run).id, "failed", MARKUP)
    requests, frames = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("websocket", lambda socket: socket.on("framereceived", lambda frame: frames.append(frame)))
    visit(tab, served, f"candidate?run={run.id}&node={failed.id}")
    expect(tab.locator(".code .fault:not(.number)")).to_have_text("b")
    tab.get_by_role("tab", name="Prompt and reply").click()
    expect(tab.get_by_test_id("stCode")).to_have_text([MARKUP, MARKUP])
    for page in PAGES:
        go_to(tab, page)
        expect(tab.get_by_text(MARKUP if page else "Sent to 127.0.0.1").first).to_be_visible()
        assert tab.locator("[src*=planted], [href*=planted]").count() == 0
    expect(tab.get_by_role("button", name="Put on a branch")).to_be_disabled()
    assert [url for url in requests if not url.startswith((served.address, "blob:")) or "planted" in url] == []
    assert frames and not any(KEY.encode() in frame for frame in frames)


def test_a_live_update_keeps_the_edit_being_read_and_the_text_being_typed(tab, served, store, going):
    going.add(going.root, "first")
    second = going.add(going.root, "second")
    visit(tab, served, f"review?run={going.id}")
    tab.get_by_role("combobox", name="Waiting").click()
    tab.get_by_role("option", name="second").click()
    expect(tab.get_by_role("heading", name="second")).to_be_visible()
    # For a moment the first edit's field is on the page too.
    tab.locator(f".st-key-why-not-{second.id}").get_by_label("Reason for rejecting").click()
    tab.keyboard.type("too ")
    going.add(going.root, "third")
    store.decide(going.root.id, "hint", "someone", "A first decision adds a table to the page.")
    store.set_status(going.id, "paused")
    expect(tab.get_by_text("3 edits to review")).to_be_visible()
    expect(tab.get_by_role("button", name="Resume")).to_be_visible()
    tab.keyboard.type("clever")
    click(tab, "Reject")
    expect(tab.get_by_text("2 edits to review")).to_be_visible()
    last = store.decisions(going.id)[-1]
    assert (last.action, last.digest, last.text) == ("reject", second.edit.candidate.digest, "too clever")


def test_two_tabs_cannot_decide_one_edit_twice(tab, served, store, going):
    going.add(going.root, "only")
    held = []

    def relay(socket):
        """Keeps back what the second tab sends from its click on, as a slow connection would."""
        server = socket.connect_to_server()
        socket.on_message(lambda sent: held.append((server, sent)) if held else server.send(sent))

    other = tab.context.new_page()
    other.route_web_socket(re.compile("stream"), relay)
    for each in (tab, other):
        visit(each, served, f"review?run={going.id}")
    held.append(None)
    click(other, "Reject")
    click(tab, "Approve")
    expect(tab.get_by_text("Nothing waits for you")).to_be_visible()
    for server, sent in held[1:]:
        server.send(sent)
    held.clear()
    expect(other.get_by_text("has already approved this code")).to_be_visible()
    assert [decision.action for decision in store.decisions(going.id)] == ["approve"]


def test_a_node_opens_from_the_live_tree_by_click_and_from_the_sorted_table_by_keyboard(tab, served, going):
    going.add(going.root, "slow", timed(0.5))
    visit(tab, served, f"tree?run={going.id}")
    table = tab.get_by_test_id("stDataFrame")
    table.click(position={"x": 200, "y": 15})
    going.add(going.root, "Best", timed(3))
    expect(table.get_by_test_id("glide-cell-2-0")).to_have_text("Best")
    table.locator("canvas").first.focus()
    tab.keyboard.press("Control+Home")
    tab.keyboard.press("Shift+Space")
    expect(tab.get_by_role("heading", name="Best")).to_be_visible()
    go_to(tab, "tree")
    point = tab.locator(".scatterlayer .point").nth(1)
    point.hover(force=True)
    expect(tab.locator(".hovertext")).to_contain_text("1 visit · reward")
    point.click(force=True)
    expect(tab.get_by_role("heading", name="slow")).to_be_visible()


def test_steering_and_the_runs_controls_reach_the_store(tab, served, store, going):
    node = going.add(going.root, "quick", timed(2))
    visit(tab, served, f"candidate?run={going.id}&node={node.id}")
    tab.get_by_role("tab", name="Steer").click()
    click(tab, "Give hint")
    expect(tab.get_by_text("A hint needs some text.")).to_be_visible()
    tab.get_by_label("A hint for").fill("fuse it")
    for button, answer in [
        ("Give hint", "The hint goes"),
        ("Branch from", "will edit this"),
        ("Pin as", "Unpin"),
        ("Unpin", "Pin as"),
        ("Prune subtree", "Pruned"),
        ("Pause", "Pausing"),
    ]:
        click(tab, button)
        expect(tab.get_by_text(answer).first).to_be_visible()
    said = [(decision.action, decision.text) for decision in store.decisions(going.id)]
    assert said == [("hint", "fuse it"), ("branch", ""), ("pin", ""), ("unpin", ""), ("prune", "")]
    assert store.requested(going.id) == "pause"


def test_a_profile_is_drawn_beside_its_parents_and_recordings_are_labelled_where_there_is_none(
    tab, served, store, going
):
    visit(tab, served, f"candidate?run={made_up(store, 12).id}")
    tab.get_by_role("tab", name="Profile").click()
    expect(tab.get_by_text("matmul is bound by the tensor cores")).to_be_visible()
    expect(tab.locator(".key")).to_have_text(["This candidate", "Its parent"])
    expect(tab.get_by_test_id("stPlotlyChart")).to_have_count(6)
    visit(tab, served, f"candidate?run={going.id}")
    tab.get_by_role("tab", name="Profile").click()
    expect(tab.get_by_text("this run is on a CPU")).to_be_visible()
    expect(tab.get_by_text(re.compile("no part of your runs.*H100"))).to_be_visible()


def test_start_refuses_a_missing_file_and_past_runs_are_compared_and_deleted(tab, served, store):
    kept, gone = (finish(made_up(store, 2)) for _ in range(2))
    visit(tab, served)
    tab.get_by_text("File or hub model").click()
    tab.get_by_label("Workload file or model").fill("/no/such/model.py")
    click(tab, "Start the run")
    expect(tab.get_by_text("/no/such/model.py does not exist")).to_be_visible()
    click(tab, "Dismiss")
    for run in (kept, gone):
        tab.locator(f".st-key-run-{run.id}").get_by_text("Compare").click()
        expect(tab.get_by_text(f"{run.id} optimized")).to_be_visible()
    click(tab.locator(f".st-key-run-{gone.id}"), "Delete")
    click(tab, "Delete this run")
    expect(tab.locator(f".st-key-run-{gone.id}")).to_have_count(0)
    assert store.runs()[0].id == kept.id


def test_start_says_what_a_cluster_is_sent_and_refuses_what_is_no_address(tab, served):
    visit(tab, served)
    tab.get_by_text("Run on a Ray cluster").click()
    tab.get_by_label("The cluster's address").fill("local")
    tab.get_by_label("The cluster's address").press("Enter")
    expect(tab.get_by_text("Sent to local: the workload file")).to_be_visible()
    click(tab, "Start the run")
    expect(tab.get_by_text("is no address of a Ray cluster")).to_be_visible()


def test_a_described_workload_runs_as_the_person_changed_it_and_its_failure_is_shown(tab, served, store, claude):
    claude.script = [Says(json.dumps({"source": "import torch\n"}))]
    visit(tab, served)
    tab.get_by_text("Describe it").click()
    tab.get_by_label("Description").fill("a norm")
    click(tab, "Start the run")
    expect(reference := tab.get_by_role("textbox", name="Reference")).to_have_value("import torch\n")
    assert store.runs()[0].status == "stopped"
    reference.fill("raise ValueError('as changed')")
    click(tab, "Approve and start")
    expect(tab.get_by_text(re.compile("The run failed.*as changed"))).to_be_visible(timeout=120_000)
    assert len(claude.requests) == 1
