import pytest

from kernelgrove.core.export.call_site import find_call_site

FACTORY = '"""Nets."""\n\nimport torch\n\n\ndef build():  # Keep me.\n    net = Net()\n    return net\n'
EDITED = FACTORY.replace("return net", "return fast.apply(net)")


def site(files, workload="workload.py", roots=(".",)):
    return find_call_site(workload, roots, files.get, "fast")


def test_the_edit_is_one_import_and_one_call_and_keeps_the_rest():
    source = "import a\r\nimport b  # B\r\n\r\ndef get_model():\r\n\treturn(Net( 1 ).eval())  # Net\r\n"
    wanted = source.replace("# B\r\n", "# B\r\nimport fast\r\n").replace(
        "(Net( 1 ).eval())", " fast.apply((Net( 1 ).eval()))"
    )
    assert site({"workload.py": source}).edited == wanted


def test_a_file_without_imports_keeps_its_docstring_first():
    found = site({"workload.py": '"""Doc."""\ndef get_model(): return Net()\n'})
    assert found.edited == '"""Doc."""\nimport fast\ndef get_model(): return fast.apply(Net())\n'


@pytest.mark.parametrize(
    ("workload", "statement"),
    [("workload.py", "from app.nets import build"), ("src/app/bench.py", "from .nets import build")],
)
def test_the_edit_goes_into_the_repositorys_own_factory(workload, statement):
    files = {"src/app/__init__.py": "", "src/app/nets.py": FACTORY}
    found = site(files | {workload: f"{statement}\ndef get_model():\n    return build().eval()\n"}, workload, ["src"])
    assert found.place.path == "src/app/nets.py"
    assert found.edited == EDITED.replace("import torch\n", "import torch\nfrom app import fast\n")


def test_a_factory_of_several_models_is_left_alone():
    nets = "def build(big):\n    if big:\n        return Big()\n    return Small()\n"
    found = site({"nets.py": nets, "workload.py": "from nets import build\ndef get_model():\n    return build(1)\n"})
    assert found.place.path == "workload.py"


def test_a_call_that_is_there_already_is_not_added_again():
    first = site({"workload.py": "def get_model():\n    return Net()\n"})
    assert site({"workload.py": first.edited}).edited == first.edited


@pytest.mark.parametrize(
    "source",
    [
        "class Model: ...\n",
        "def get_model():\n    if x:\n        return A()\n    return B()\n",
        "def get_model(fast=True):\n    return Net()\n",
        "def get_model(:\n",
    ],
)
def test_there_is_no_edit_where_the_place_is_not_clear(source):
    assert site({"workload.py": source}) is None
