import itertools
from textwrap import dedent

import pytest
from playbook import best, traced

from kernelgrove.core import recording
from kernelgrove.core.errors import BadInput

NUMBERS = itertools.count()
LAYERS = """
    import torch
    from torch import nn

    class Layer(nn.Module):
        def __init__(self, index, width=64):
            super().__init__()
            self.index, self.norm, self.linear = index, nn.LayerNorm(64), nn.Linear(64, width)

        def forward(self, x, *, cache=None):
            x = self.linear(self.norm(x))
            return {"hidden": (x if cache is None else x + cache.grow(x, self.index).mean(1, keepdim=True),)}

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([Layer(0), Layer(1), Layer(2, width=4096)])

        def forward(self, x, cache=None):
            for layer in self.layers:
                x = layer(x, cache=cache)["hidden"][0]
            return x

    def get_inputs():
        return {"x": torch.randn(2, 96, 64)}
"""


@pytest.fixture
def trace_of(tmp_path):
    def trace(*parts, **settings):
        file = tmp_path / f"traced_{next(NUMBERS)}.py"
        file.write_text("\n".join(map(dedent, parts)))
        return traced(file, tmp_path, **{"device": "cpu"} | settings)

    return trace


def test_like_layers_share_a_target_and_the_stack_is_none(trace_of):
    trace = trace_of(LAYERS)
    assert {target.paths for target in trace.targets} == {("layers.0", "layers.1"), ("layers.2",)}
    assert [target.worth for target in trace.targets] == sorted((t.worth for t in trace.targets), reverse=True)
    shared = next(target for target in trace.targets if target.calls == 2)
    assert recording.load(shared.recording).indices == ("index",)
    assert shared.source.startswith("def forward(self, x, *, cache=None):")
    assert "self.linear.weight: float32 [64, 64]" in shared.outline
    assert 0 < shared.floor_ms <= shared.eager_ms


def test_a_prompt_and_its_steps_are_two_targets_with_the_cache_as_each_call_met_it(trace_of):
    generation = """
        class Cache:
            def __init__(self):
                self.rows = {}

            def grow(self, x, index):
                self.rows[index] = torch.cat([self.rows[index], x], 1) if index in self.rows else x
                return self.rows[index]

        def run(model, x):
            cache = Cache()
            return [model(part, cache) for part in (x, *(row.clone() for row in x[:, :8].split(1, 1)))]
    """
    first = [target for target in trace_of(LAYERS, generation).targets if "layers.0" in target.paths]
    steps = recording.load(max(first, key=lambda target: target.calls).recording)
    assert sorted(target.calls for target in first) == [2, 16]
    assert [call.kwargs["cache"].rows[0].shape[1] for call in steps.calls] == [96, 97, 98]


def test_a_module_that_reads_its_data_is_searched_through_its_parts(trace_of):
    gate = """
        plain = Layer.forward
        Layer.forward = lambda self, x, cache=None: plain(self, x if x.sum() > 0 else -x)
    """
    targets = {target.class_name: target for target in trace_of(LAYERS, gate).targets}
    assert best(targets["Layer"]) is None
    assert best(targets["LayerNorm"]).recipe == ("layer_norm",)


@pytest.mark.parametrize(
    ("more", "settings"),
    [("def get_samples(): return [{'x': torch.randn(3, 40, 64)}]", {}), ("", {"free": ("x:0", "x:1")})],
)
def test_free_sizes_are_recorded_at_odd_sizes_and_at_one(trace_of, more, settings):
    target = trace_of(LAYERS, more, **settings).targets[0]
    shapes = [call.args[0].shape for call in recording.load(target.recording).unseen]
    assert any(batch % 2 and length % 2 and batch > 1 < length for batch, length, _ in shapes)
    assert list(target.guards["free"].values()) == [1, 1]


@pytest.mark.parametrize(
    ("settings", "message"), [({"free": ("y:0",)}, "Choose from x:0, x:1, x:2"), ({"device": "cuda:99"}, "no device")]
)
def test_a_wrong_option_names_the_choices(trace_of, settings, message):
    with pytest.raises(BadInput, match=message):
        trace_of(LAYERS, **settings)


def test_the_like_layers_of_a_hybrid_share_a_target(trace_of):
    trace = trace_of(
        LAYERS,
        """
        class Either(nn.Module):
            def __init__(self, index):
                super().__init__()
                self.name = "even" if index % 2 == 0 else "odd"
                self.add_module(self.name, Layer(index))

            def forward(self, x, *, cache=None):
                return getattr(self, self.name)(x, cache=cache)

        def get_model():
            model = Model()
            model.layers = nn.ModuleList(map(Either, range(4)))
            return model
        """,
    )
    assert {target.paths for target in trace.targets} == {("layers.0", "layers.2"), ("layers.1", "layers.3")}


def test_two_stacks_that_each_count_from_zero_share_a_target(trace_of):
    trace = trace_of(
        LAYERS,
        """
        def get_model():
            stacks = [Model(), type("Other", (Model,), {})()]
            for stack in stacks:
                stack.layers[2] = Layer(2)
            return nn.Sequential(*stacks)

        def get_inputs():
            return [torch.randn(2, 96, 64)]
        """,
    )
    assert [target.calls for target in trace.targets if target.class_name == "Layer"] == [6]


def test_experts_that_share_out_the_rows_are_one_target_for_any_number_of_them(trace_of):
    mixture = """
        class Mixture(nn.Module):
            def __init__(self):
                super().__init__()
                self.experts = nn.ModuleList(Layer(index) for index in range(3))

            def forward(self, x):
                choice = (x[:, 0] > -1).int() + (x[:, 0] > 0)
                return [expert(x[choice == index]) for index, expert in enumerate(self.experts)]

        def get_model():
            return Mixture()

        def get_inputs():
            return [torch.linspace(-2, 4, 600)[:, None].repeat(1, 64) ** 3 - 0.5]
    """
    target = next(target for target in trace_of(LAYERS, mixture).targets if target.calls == 3)
    assert target.guards["args"][0]["shape"] == ["A", 64]


def test_a_layer_overlaps_a_part_that_it_shares_with_the_model(trace_of):
    shared = """
        def get_model():
            model = Model()
            layers = model._modules.pop("layers")
            model.norm, model.layers = layers[0].norm, layers
            layers[1].norm = model.norm
            return model
    """
    targets = {target.paths: target for target in trace_of(LAYERS.replace("4096", "64"), shared).targets}
    (layer,) = [target for paths, target in targets.items() if "layers.0" in paths]
    assert targets["norm",].overlaps(layer) and targets["norm",].lies_in(layer)


@pytest.mark.parametrize("has_cache", [False, True])
def test_layers_behind_a_patch_embedding_are_also_one_target_unless_they_get_a_cache(trace_of, has_cache):
    more = f"""
        class Cache:
            def grow(self, x, index):
                return x

        class Seeing(Model):
            def __init__(self):
                super().__init__()
                self.patches = nn.Conv2d(2, 2, 1)

            def forward(self, x, cache=None):
                return super().forward(self.patches(x[None])[0], cache)

        get_model = Seeing

        def run(model, x):
            return model(x, Cache() if {has_cache} else None)
    """
    paths = {target.paths for target in trace_of(LAYERS, more).targets}
    assert ("layers.0", "layers.1") in paths and (("",) in paths) != has_cache
