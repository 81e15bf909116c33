import ast
import subprocess
import sys

import pytest
import samples
from ruff import find_ruff_bin

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.errors import BadInput
from kernelgrove.core.export.package import check_destination, render_package, tidied, write_package
from kernelgrove.core.types import Finish

CANDIDATE = Candidate("def forward(self, x):\n    return x\n", {"twice.py": "TWO = 2\n"})
WINNERS = [(samples.target("first"), CANDIDATE), (samples.target("second"), CANDIDATE)]
FINISHES = [Finish(), Finish(graph=True), Finish("targets"), Finish("model", "max-autotune", graph=True)]


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("winners", [WINNERS, []])
@pytest.mark.parametrize("finish", FINISHES)
def test_a_package_is_clean_and_needs_only_torch(tmp_path, winners, finish):
    files = tidied(render_package(winners, finish))
    write_package(files, tmp_path / "fast")
    options = "--isolated", "--no-cache", "--line-length=120", str(tmp_path / "fast")
    subprocess.run([find_ruff_bin(), "check", "--select=E,F,I", *options], check=True)
    subprocess.run([find_ruff_bin(), "format", "--check", *options], check=True)
    nodes = [node for text in files.values() for node in ast.walk(ast.parse(text))]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"torch"}
    assert ("_graphs.py" in files) == finish.graph
    assert ("_generation.py" in files) == (finish.compile == "model" and not finish.graph)
    assert ("_decoding.py" in files) == (finish.graph and not (winners and finish.compile == "targets"))


def test_a_shared_kernel_is_there_once():
    assert [path for path in render_package(WINNERS) if path.endswith("twice.py")] == ["kernels/twice.py"]


def test_formatting_never_changes_the_approved_syntax_tree():
    docstring = 'def forward(self,x):\n  """ Padded.  """\n  return x\n'
    files = tidied({"a.py": "def forward(self,x):\n  return x\n", "b.py": docstring, "c.py": "def ("})
    assert files == {"a.py": CANDIDATE.source, "b.py": docstring, "c.py": "def ("}


@pytest.mark.parametrize("name", ["../escape.py", "/absolute.py", "a/b.py", ".."])
def test_a_kernel_file_cannot_leave_its_folder(name):
    with pytest.raises(BadInput, match="plain file name"):
        render_package([(samples.target(), Candidate("", {name: ""}))])


def test_a_second_export_replaces_the_first_with_its_caches(tmp_path):
    write_package({"old.py": "1", "kernels/old.py": "1"}, tmp_path)
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "__pycache__" / "old.pyc").write_text("")
    write_package({"new.py": "2"}, tmp_path)
    assert contents(tmp_path).keys() == {"new.py", "manifest.json"}


@pytest.mark.parametrize(
    ("exported", "file", "message"),
    [
        (False, "notes.txt", "not an earlier export"),
        (False, "manifest.json", "not an earlier export"),
        (True, "notes.txt", "edited .*notes.txt"),
        (True, "a.py", "edited .*a.py"),
    ],
)
def test_a_folder_with_the_users_work_is_refused_and_kept(tmp_path, exported, file, message):
    if exported:
        write_package({"a.py": "1"}, tmp_path)
    (tmp_path / file).write_text("[]")
    before = contents(tmp_path)
    with pytest.raises(BadInput, match=message):
        write_package({"a.py": "2"}, tmp_path)
    assert contents(tmp_path) == before


def test_a_failure_while_writing_leaves_the_earlier_export(tmp_path):
    write_package({"a.py": "1"}, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(OSError, match="too long"):
        write_package({"a.py": "2", "b" * 999: ""}, tmp_path)
    assert contents(tmp_path) == before


def test_the_destination_is_checked_without_making_it(tmp_path):
    check_destination(tmp_path / "new" / "fast")
    assert not (tmp_path / "new").exists()
    (tmp_path / "file").write_text("")
    with pytest.raises(BadInput, match="not a folder"):
        check_destination(tmp_path / "file" / "fast")
