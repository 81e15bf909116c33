import pytest
import torch
from playbook import functions

from kernelgrove.assets import ASSETS
from kernelgrove.search.playbook.kernels._cuda import compiled, spelled
from kernelgrove.search.playbook.library import with_kernels

EXAMPLE = ASSETS / "prompts" / "cuda"
SOURCE = "from .kernels.scale import scale\n\n\ndef forward(self, x):\n    return scale(x, 0.5)\n"


@pytest.fixture
def forward(tmp_path):
    files = {"scale.py": (EXAMPLE / "scale.py.j2").read_text(), "scale.cu": (EXAMPLE / "scale.cu").read_text()}
    return functions(with_kernels(SOURCE, files), tmp_path).forward


@pytest.mark.parametrize(("architecture", "dtype"), [("sm_80", torch.float16), ("sm_90", torch.bfloat16)])
def test_the_example_in_the_prompt_compiles(architecture, dtype):
    assert compiled(EXAMPLE / "scale.cu", architecture, spelled({"T": dtype})).code.startswith(b"\x7fELF")


def test_a_build_error_names_the_file_and_the_line(tmp_path):
    (tmp_path / "broken.cu").write_text("\n__global__ void broken() { nothing(); }")
    with pytest.raises(Exception, match=r"broken.cu\(2\)"):
        compiled(tmp_path / "broken.cu", "sm_90")


def test_a_tensor_on_the_cpu_never_reaches_the_kernel(forward):
    with pytest.raises(ValueError, match="on one GPU"):
        forward(None, torch.ones(4))


@pytest.mark.gpu
def test_it_runs_eagerly_in_a_graph_and_under_compile(forward):
    x = torch.randn(1000, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(forward(None, x), x / 2)
    assert torch.equal(torch.compile(forward, fullgraph=True)(None, x), x / 2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = forward(None, x)
    x.normal_()
    graph.replay()
    assert torch.equal(result, x / 2)
