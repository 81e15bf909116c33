import subprocess
import sys

import pytest
import torch

from kernelgrove.core import recording
from kernelgrove.core.errors import BadInput
from kernelgrove.core.workload import load_workload

PLAIN = """import torch

def get_model():
    return torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Dropout(0.5))

def get_inputs():
    return [torch.ones(3, 4)]
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__") or vars(module).get("__path__")):
            del sys.modules[name]


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return file


def result(file):
    recording.save(load_workload(file, "cpu"), saved := file.with_name("saved.pt"))
    workload = recording.load(saved)
    return workload(workload.calls[0])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("windows.py", b"\xef\xbb\xbf" + PLAIN.replace("\n", "\r\n").encode()),
        ("mes modèles/my model.py", PLAIN),
        ("model.v2.py", PLAIN),
        ("random.py", PLAIN),
        ("script.py", PLAIN + "import argparse\nargparse.ArgumentParser().parse_args()\nprint('hello')\n"),
        ("guarded.py", PLAIN + "if __name__ == '__main__':\n    raise SystemExit('training')\n"),
        ("one_tensor.py", PLAIN.replace("[torch.ones(3, 4)]", "torch.ones(3, 4)")),
        ("yields.py", PLAIN.replace("return [torch.ones(3, 4)]", "yield torch.ones(3, 4)")),
        ("with.dataclass.py", PLAIN + "import dataclasses\n@dataclasses.dataclass\nclass Options:\n    n: 'int' = 1\n"),
        ("keywords.py", PLAIN.replace("[torch.ones(3, 4)]", "{'input': torch.ones(3, 4)}")),
        ("bench.py", PLAIN.replace("get_model()", "Model()") + "def get_init_inputs():\n    return []\n"),
    ],
)
def test_a_file_as_people_write_it_gives_what_a_plain_one_does(tmp_path, name, text):
    assert torch.equal(result(write(tmp_path / name, text)), result(write(tmp_path / "plain" / "plain.py", PLAIN)))


@pytest.mark.parametrize("package", ["nets/__init__.py", "nets/no_init.txt"])
def test_relative_and_project_imports_work(tmp_path, package):
    write(tmp_path / "pyproject.toml", "")
    write(tmp_path / "settings_of_theirs.py", "ROWS = 7")
    write(tmp_path / package, "")
    write(tmp_path / "nets" / "parts.py", PLAIN)
    text = "import torch\nfrom settings_of_theirs import ROWS\nfrom .parts import get_model\n"
    assert len(result(write(tmp_path / "nets" / "w.py", text + "get_inputs = lambda: [torch.ones(ROWS, 4)]"))) == 7


CONFIGURED = """import pathlib, torch
SCALE = float(pathlib.Path(__file__).with_name("scale.txt").read_text())
class Scaled(torch.nn.Module):
    def forward(self, x):
        return SCALE * x
"""


def test_another_process_needs_no_file_that_was_read_on_import_and_gets_the_users_precision(tmp_path):
    write(tmp_path / "scale.txt", "3")
    write(tmp_path / "configured.py", CONFIGURED)
    text = "import torch\nfrom configured import Scaled as get_model\nget_inputs = lambda: torch.ones(1)\n"
    write(tmp_path / "uses_it.py", text)
    torch.set_float32_matmul_precision("high")
    try:
        recording.save(load_workload(tmp_path / "uses_it.py", "cpu"), tmp_path / "saved.pt")
    finally:
        torch.set_float32_matmul_precision("highest")
    (tmp_path / "scale.txt").unlink()
    use = "import torch; w = torch.load('saved.pt', weights_only=False)\n"
    use += "print(w(w.calls[0]).item(), torch.get_float32_matmul_precision())"
    assert subprocess.check_output([sys.executable, "-c", use], cwd=tmp_path, text=True) == "3.0 high\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import torch\n1 / 0", r"bad.py, line 2: importing it raised ZeroDivisionError"),
        ("def broken(:", "SyntaxError"),
        ("import sys; sys.exit(3)", "SystemExit: 3"),
        ("x = 1", r"does not define get_model\(\)"),
        (PLAIN.replace("return torch.nn.Seq", "torch.nn.Seq"), "returned NoneType"),
        (
            PLAIN.replace("ones(3, 4)", "ones(3, 5)"),
            r"running the model on get_inputs\(\) raised RuntimeError: .*shapes",
        ),
    ],
)
def test_a_file_that_does_not_work_names_the_cause(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        load_workload(write(tmp_path / "bad.py", text), "cpu")


def test_a_copy_keeps_strides_and_shared_storage():
    whole = torch.arange(24.0).view(4, 6)
    left, right = recording.clone((whole[:, 1:4], whole[:, 3:]), lambda flat: flat.double())
    assert (left.stride(), left.storage_offset(), left.dtype) == ((6, 1), 1, torch.float64)
    left[0, 2] = -1
    assert (right[0, 0], whole[0, 3]) == (-1, 3)


def test_a_model_with_the_hooks_of_transformers_still_collects_its_outputs_in_a_worker(tmp_path):
    from transformers import ViTConfig, ViTModel
    from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 8}
    model, image = ViTModel(ViTConfig(image_size=16, **sizes)).eval(), torch.randn(1, 3, 16, 16)
    expected = model(image, output_hidden_states=True).hidden_states
    recording.save(model, file := tmp_path / "model.pt")
    del _CAN_RECORD_REGISTRY[str(ViTModel)]  # A worker runs no constructor.
    torch.testing.assert_close(recording.load(file)(image, output_hidden_states=True).hidden_states, expected)
