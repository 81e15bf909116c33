import pytest
from samples import Planted, timed

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.errors import BadInput
from kernelgrove.search import review
from kernelgrove.search.playbook.library import with_kernels
from kernelgrove.search.review import Review, awaiting_approval
from kernelgrove.search.submit import Duplicate, submit
from kernelgrove.storage.store import Store


def read(planted):
    return Review(planted.store, planted.id)


def by_user(planted, parent, source, kernels=None, author="user"):
    return submit(planted.store, parent.id, source, kernels or {}, author=author, by="me", title="Mine")


def test_trust_and_approval_follow_the_code():
    planted = Planted(Store())
    own = planted.add(planted.root, "playbook", timed(2))
    own_tuned = planted.add(own, "tuned", timed(2), "tuner")
    written = planted.add(own_tuned, "claude", timed(3), "claude")
    tuned = planted.add(written, "claude tuned", timed(3), "tuner")
    rewritten = planted.add(tuned, "claude again", timed(3), "claude")
    nodes = [own, own_tuned, written, tuned, rewritten]
    assert [read(planted).is_trusted(node.id) for node in nodes] == [True, True, False, False, False]
    assert awaiting_approval(planted.store, planted.id, nodes) == [written, tuned, rewritten]
    planted.store.decide(written.id, "approve", "me")
    assert awaiting_approval(planted.store, planted.id, nodes) == [rewritten]
    assert not read(planted).is_trusted(tuned.id)


def test_with_review_off_only_rejected_code_is_held_back():
    planted = Planted(Store(), review="off")
    first, second = (planted.add(planted.root, name, timed(2), "claude") for name in "ab")
    planted.store.decide(second.id, "reject", "me")
    assert awaiting_approval(planted.store, planted.id, [first, second]) == [second]


def test_rejecting_one_setting_rejects_the_code_but_not_a_rewrite_of_it():
    planted = Planted(Store())
    written = planted.add(planted.root, "a", timed(2), "claude")
    tuned, other = (planted.add(written, name, timed(2), "tuner") for name in "bc")
    mine = by_user(planted, written, "def forward(self, x): ...")
    planted.store.decide(tuned.id, "reject", "me", "Unreadable.")
    assert [read(planted).is_excluded(node.id) for node in (written, tuned, other, mine)] == [True, True, True, False]


@pytest.mark.parametrize(
    ("settings", "confined", "waiting"),
    [
        ({}, True, []),
        ({}, False, ["claude"]),
        ({"review": "off"}, False, ["claude"]),
        ({"sandbox": False}, False, []),
        ({"review": "before-run"}, True, ["playbook", "claude"]),
    ],
)
def test_what_waits_before_it_runs(monkeypatch, settings, confined, waiting):
    monkeypatch.setattr(review, "can_confine", lambda: confined)
    planted = Planted(Store(), **settings)
    for author in ("playbook", "claude"):
        planted.add(planted.root, author, author=author)
    by_user(planted, planted.root, "def forward(self, x): ...")
    assert [node.author for node in read(planted).waiting()] == waiting


def test_an_agent_cannot_approve_its_own_edit():
    planted = Planted(Store())
    node = by_user(planted, planted.root, "def forward(self, x): ...", author="agent")
    assert awaiting_approval(planted.store, planted.id, [node]) == [node]


@pytest.mark.parametrize("name", ["../a.py", "/a.py", "a/b.py", "__init__.py", "a.so", "a.py\n", "", "a b.py", "é.py"])
def test_a_kernel_file_needs_a_plain_name(name):
    planted = Planted(Store())
    with pytest.raises(BadInput, match="cannot name a kernel file"):
        by_user(planted, planted.root, "def forward(self, x): ...", {name: ""})
    assert planted.store.nodes(planted.id) == [planted.root]


def test_the_same_code_is_not_taken_twice_nor_any_under_a_pruned_node():
    planted = Planted(Store())
    node = by_user(planted, planted.root, "A = 1")
    with pytest.raises(Duplicate, match=f"node {node.id}"):
        by_user(planted, node, "A = 1")
    planted.store.decide(node.id, "prune", "me")
    with pytest.raises(BadInput, match="pruned"):
        by_user(planted, node, "A = 2")


def test_an_edit_keeps_the_files_that_it_still_uses_and_gets_those_of_the_playbook():
    planted = Planted(Store())
    files = {"fused.py": "from ._cpp import build", "fused.cpp": "// mine", "old.py": "", "_cpp.py": "# changed"}
    parent = planted.add(planted.root, Candidate("from .kernels.old import f", files), author="claude")
    source = "from .kernels.fused import f\nfrom .kernels.masks import is_causal"
    kernels = by_user(planted, parent, source).edit.candidate.kernels
    del files["old.py"]
    assert kernels == with_kernels(source, files).kernels
    assert "masks.py" in kernels
