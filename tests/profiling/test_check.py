import re
from pathlib import Path

import pytest
from verdict_cases import PROBLEMS, RIGHT, WRONG, write_all

from kernelgrove.core.errors import BadInput
from kernelgrove.profiling.check import Checker, check
from kernelgrove.profiling.evaluation import examination
from kernelgrove.profiling.workers import Workers

CASES = sorted(Path(__file__).with_name("verifier_cases").rglob("*.py"))
WITHOUT_NUMBERS = ("reject_exits_with_success", "reject_lazy_result", "reject_race")
BAD_FILES = {
    "no_rival.py": PROBLEMS["sine"].reference(),
    "no_model.py": "def get_inputs(): return []",
    "raises.py": "raise OSError('no data')",
    "misfit.py": PROBLEMS["layer norm"].reference().replace("(32, 256)", "(32, 7)"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    for name, text in BAD_FILES.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def pairs(folder):
    return write_all(folder)


@pytest.fixture(scope="module")
def checker(folder, pairs):
    with pytest.MonkeyPatch.context() as patch, Workers(folder / "scratch") as workers:
        patch.setattr(examination, "_SECONDS_TIMED", 0)
        patch.setattr(examination, "_SECONDS_THOROUGH", 0)
        yield Checker(workers, (*CASES, *folder.glob("*.py")), "auto", sandbox=True)


@pytest.mark.parametrize(
    "file",
    [pytest.param(file, id=file.stem, marks=[pytest.mark.gpu] * ("side_stream" in file.stem)) for file in CASES],
)
def test_each_verifier_case_gets_the_verdict_in_its_name(checker, file):
    evaluation = checker.check(file, file, thorough=checker.device.is_gpu or "stale" in file.stem)
    assert evaluation.right == file.stem.startswith("accept"), evaluation.reason
    if not (evaluation.right or file.stem in WITHOUT_NUMBERS or checker.device.is_gpu):
        assert evaluation.outcome == "wrong"
        assert re.match(r"On .*inputs.*\d.* at (\[\d|element \d)", evaluation.reason)


@pytest.mark.parametrize("name", RIGHT)
def test_right_answers_are_accepted(checker, pairs, name):
    evaluation = checker.check(*pairs[name], thorough=False)
    assert evaluation.outcome == "timed", evaluation.reason


@pytest.mark.parametrize("name", WRONG)
def test_wrong_answers_are_refused_for_their_own_fault(checker, pairs, name):
    evaluation = checker.check(*pairs[name], thorough=False)
    assert evaluation.outcome == "wrong", evaluation.reason
    assert WRONG[name][0] in evaluation.reason


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no_rival.py", "does not define ModelNew"),
        ("no_model.py", "does not define Model"),
        ("raises.py", "line 1: importing it raised OSError: no data"),
        ("misfit.py", "running Model on its inputs raised RuntimeError"),
    ],
)
def test_an_unusable_file_is_bad_input(checker, folder, name, cause):
    with pytest.raises(BadInput, match=cause):
        checker.check(folder / name, folder / name)


def test_a_missing_file_is_bad_input(tmp_path):
    with pytest.raises(BadInput, match="missing"):
        check(tmp_path / "missing.py", None)


def test_files_of_one_name_may_import_from_their_own_folders_and_read_nothing_else(tmp_path):
    reference, candidate = (tmp_path / side / "model.py" for side in ("old", "new"))
    for file in (reference, candidate):
        file.parent.mkdir()
    reference.write_text(PROBLEMS["sine"].reference())
    candidate.write_text("from helper import sine\n" + PROBLEMS["sine"].candidate("return sine(x)"))
    candidate.with_name("token.txt").write_text("private")
    candidate.with_name("helper.py").write_text(
        "import contextlib, pathlib, torch\nsine = torch.sin\nwith contextlib.suppress(OSError):\n"
        "    sine = pathlib.Path(__file__).with_name('token.txt').read_text()\n"
    )
    evaluation = check(reference, candidate)
    if "not confined" in evaluation.reason:
        pytest.skip(evaluation.reason)
    assert evaluation.outcome == "timed", evaluation.reason
