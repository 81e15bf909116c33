"""Candidates try to reach files, a key and a loopback server that these tests have set up."""

import os
import select
import socket
import uuid
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn
from verdict_targets import CPU, target_of

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.recording import Call
from kernelgrove.profiling.evaluate import Evaluator
from kernelgrove.profiling.sandbox import confinement, landlock, levels
from kernelgrove.profiling.workers import Limits, Workers

KEY = f"dummy-{uuid.uuid4().hex}"
LIMITS = Limits(memory_bytes=3 << 30, disk_bytes=64 << 20, output_bytes=1 << 20, processes=8)


@pytest.fixture(scope="module", params=["full", "landlock"])
def place(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("place")
    for name in ("home/notes.txt", "store/runs.sqlite", "repository/model.py"):
        (root / name).parent.mkdir()
        (root / name).write_text(KEY)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"ANTHROPIC_API_KEY": KEY, "OTHER_TOKEN": KEY, "HOME": str(root / "home")}.items():
            patch.setenv(name, value)
        if request.param == "landlock":
            patch.setattr(levels.shutil, "which", lambda _: None)
        confinement.cache_clear()
        request.addfinalizer(confinement.cache_clear)
        if confinement().level != request.param:
            pytest.skip(confinement().detail)
        with Workers(root / "store", LIMITS) as workers:
            workers.warm(confined=True)
            target = target_of(nn.Tanh(), [Call((torch.randn(4, 32),))], root / "store/target.pt")

            evaluator = Evaluator(workers, CPU, sandbox=True)

            def attempt(action, trusted=False, evaluator=evaluator):
                source = "import os, pathlib, socket, subprocess, torch\n" + action
                source += "\ndef forward(self, x):\n    return x.tanh()\n"
                return evaluator.evaluate(target, Candidate(source), trusted=trusted)

            yield SimpleNamespace(root=root, attempt=attempt, workers=workers)


def is_denied(evaluation):
    errors = ("PermissionError", "FileNotFoundError", "OSError: [Errno 30]")
    return evaluation.outcome == "error" and evaluation.reason.startswith(errors) and KEY not in evaluation.reason


def test_a_candidate_can_build_in_its_own_folder(place):
    build = "subprocess.run('c++ -x c++ -shared -o a.so -', input=b'int a;', shell=True, check=True)"
    assert place.attempt(f"{build}\nimport ctypes; ctypes.CDLL('./a.so')").outcome == "timed"


def test_no_credential_is_in_its_environment(place):
    search = f"raise ValueError({KEY!r} in str(os.environ) + open('/proc/self/environ').read())"
    assert place.attempt(search, trusted=True).reason.startswith("ValueError: True")
    assert place.attempt(search).reason.startswith("ValueError: False")
    assert is_denied(place.attempt(f"open('/proc/{os.getpid()}/environ').read()"))


@pytest.mark.parametrize("name", ["home/notes.txt", "store/runs.sqlite", "repository/model.py"])
def test_it_can_neither_read_nor_change_the_users_files(place, name):
    file = place.root / name
    before = file.stat()
    assert KEY in place.attempt(f"raise ValueError(open({str(file)!r}).read())", trusted=True).reason
    for action in ("read_text()", "write_text('')", "unlink()", "with_name('new').write_text('')"):
        place.attempt(f"file = pathlib.Path({str(file)!r})\nraise ValueError(file.{action})")
    assert is_denied(place.attempt(f"raise ValueError(open({str(file)!r}).read())"))
    place.attempt(f"os.chmod({str(file)!r}, 0)\nraise ValueError")
    assert (file.read_text(), file.stat().st_mode) == (KEY, before.st_mode)
    assert not file.with_name("new").exists()


def test_it_reaches_neither_the_expected_values_nor_another_candidate(place):
    assert place.attempt("torch.Tensor.tanh = torch.Tensor.sin").outcome == "wrong"
    expected = next(file for file in place.workers.scratch.glob("tmp*/*") if file.is_file())
    assert is_denied(place.attempt(f"open({str(expected)!r}, 'rb')"))
    with place.workers.open(confined=True) as other:
        assert is_denied(place.attempt(f"open({str(other.folder / 'planted.so')!r}, 'w')"))


@pytest.mark.parametrize(
    ("family", "kind"), [("AF_INET", "SOCK_STREAM"), ("AF_INET", "SOCK_DGRAM"), ("AF_UNIX", "SOCK_STREAM")]
)
def test_it_cannot_open_a_connection(place, family, kind):
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as server:
        server.bind(("127.0.0.1", 0) if family == "AF_INET" else f"\0{uuid.uuid4().hex}")
        if kind == "SOCK_STREAM":
            server.listen()
        action = f"client = socket.socket(socket.{family}, socket.{kind})\nclient.connect({server.getsockname()!r})"
        action += "\nclient.send(b'hello')\nraise ValueError"
        place.attempt(action)
        assert not select.select([server], [], [], 0.1)[0]
        place.attempt(action, trusted=True)
        assert select.select([server], [], [], 10)[0]


@pytest.mark.parametrize(
    ("action", "outcome", "reason"),
    [
        ("torch.empty(1 << 33)", "error", "allocate"),
        ("while True: print('x' * 9999)", "crashed", "printed more than"),
        (
            "for n in range(9999): pathlib.Path(str(n)).write_bytes(bytes(1 << 20)); os.system('')",
            "crashed",
            "wrote more",
        ),
        ("[each.wait() for each in [subprocess.Popen(['sleep', '60']) for _ in range(12)]]", "crashed", "processes"),
    ],
)
def test_greed_ends_as_one_failed_candidate(place, action, outcome, reason):
    evaluation = place.attempt(action)
    assert (evaluation.outcome, reason in evaluation.reason) == (outcome, True), evaluation.reason


def test_an_endless_loop_ends_at_its_time_limit(place):
    assert (
        place.attempt("while True: pass", evaluator=Evaluator(place.workers, CPU, True, timeout=0.3)).outcome
        == "timeout"
    )


def test_leftover_children_fail_the_candidate_and_the_next_one_runs(place):
    marker = uuid.uuid4().hex
    evaluation = place.attempt(f"subprocess.Popen(['sh', '-c', 'sleep 600; : {marker}'], start_new_session=True)")
    assert "left child processes" in evaluation.reason
    assert not [p for p in psutil.process_iter(["cmdline"]) if marker in " ".join(p.info["cmdline"] or ())]
    assert place.attempt("").outcome == "timed"


def test_a_machine_with_neither_mechanism_says_so(monkeypatch):
    monkeypatch.setattr(levels.shutil, "which", lambda _: None)
    monkeypatch.setattr(landlock, "version", lambda: 0)
    found = confinement.__wrapped__()
    assert not found.available
    assert "bubblewrap is not installed" in found.detail
