"""The package at work in a process that cannot import Kernelgrove."""

import export_samples as samples
import export_scenarios as scenarios
import playbook
import pytest
from standalone import Standalone

GENERATING = """\
import torch
from export_models import llama as get_model

def get_inputs():
    return [torch.randint(3, 64, (1, 6))]

def get_samples():
    return [[torch.randint(3, 64, (3, 9))]]

def run(model, prompt):
    return model.generate(prompt, max_new_tokens=3, min_new_tokens=3, do_sample=False)
"""


@pytest.fixture(scope="module")
def process():
    with Standalone() as process:
        yield process


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return samples.written(tmp_path_factory.mktemp("small"), [(samples.block_target(), samples.BLOCK)])


@pytest.fixture(scope="module")
def from_the_playbook(tmp_path_factory):
    """The playbook's own candidates for a small Llama's layers, for the prompt and for each token."""
    folder = tmp_path_factory.mktemp("llama")
    (folder / "exported_llama.py").write_text(GENERATING)
    targets = playbook.traced(folder / "exported_llama.py", folder).targets
    layers = [target for target in targets if target.class_name == "LlamaDecoderLayer"]
    return samples.written(folder, [(target, playbook.best(target).candidate) for target in layers])


@pytest.mark.parametrize("name", scenarios.ANY_MODEL)
def test_a_small_model_stays_right(process, small, name):
    process.call("export_scenarios", "play", name, small, "stack")


@pytest.mark.parametrize("name", scenarios.ANY_MODEL + scenarios.TRANSFORMERS)
def test_a_llama_with_the_playbooks_kernels_stays_right(process, from_the_playbook, name):
    process.call("export_scenarios", "play", name, from_the_playbook, "llama")
