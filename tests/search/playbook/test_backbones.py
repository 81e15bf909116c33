import torch
from playbook import patched, traced
from transformers.utils.output_capturing import _active_collector

WORKLOAD = """
import torch
from transformers import ConvNextBackbone, ConvNextConfig

def get_model():
    return ConvNextBackbone(ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[2, 1], out_indices=[1, 2]))

def get_inputs():
    return [torch.randn(1, 3, 16, 16)]
"""


@torch.no_grad()
def test_a_network_that_collects_its_features_through_the_hooks_of_transformers_is_one_target(tmp_path):
    (file := tmp_path / "backbone.py").write_text(WORKLOAD)
    exec(WORKLOAD, names := {})
    model, (image,) = names["get_model"]().eval(), names["get_inputs"]()
    expected = model(image).feature_maps
    package, _ = patched(model, [t for t in traced(file, tmp_path, device="cpu").targets if t.paths == ("",)], tmp_path)
    torch.testing.assert_close(model(image).feature_maps, expected, rtol=1e-4, atol=1e-4)
    assert package.stats(model)["served"] == 1
    token = _active_collector.set({"hidden_states": []})  # As a model around it does, when asked for them.
    model(image)
    _active_collector.reset(token)
    assert package.stats(model)["served"] == 1
