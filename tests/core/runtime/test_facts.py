import functools
import importlib.util
import json
import sys
import uuid

import export_models as models
import pytest
import torch
from kernel_backends import find
from torch import nn

from kernelgrove.core.runtime._facts import Survey, difference, module_facts
from kernelgrove.core.runtime._watch import has_changed, watch

SOURCE = """\
import types
import torch
from torch import nn

SCALE = 2
LIMITS = {"high": 9, "unused": 0}

def helper(x, shift=1):
    return (x * SCALE + shift).clamp(max=LIMITS["high"])

def unused(x):
    return x + 5

class Base(nn.Module):
    def forward(self, x):
        return x - 3

class Layer(Base):
    power = 2

    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(eps=0.1, name="first", dtype="any", order=[0, 1])
        self.act = torch.tanh
        self.label = "one"
        self.conv = nn.Conv1d(2, 2, 1, padding_mode="zeros")

    def bend(self, x):
        return x.sin()

    def forward(self, x):
        settings = self.config
        x = self.act(self.bend(helper(super().forward(x)))) ** self.power
        return self.conv(x.permute(settings.order)).to(x.dtype) + settings.eps
"""


def built(folder, source):
    """Each under a module name of its own."""
    (file := folder / f"model_{uuid.uuid4().hex}.py").write_text(source)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Layer().eval()


def guards_of(module):
    return json.loads(json.dumps({"facts": module_facts(module), "indices": []}))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("x * SCALE", "x / SCALE", "helper"),
        ("SCALE = 2", "SCALE = 3", "helper"),
        ("shift=1", "shift=2", "helper"),
        ('"high": 9', '"high": 8', "helper"),
        ("x - 3", "x - 4", "Base.forward"),
        ("x.sin()", "x.cos()", "Layer.bend"),
        ("power = 2", "power = 3", "power"),
        ("eps=0.1", "eps=0.2", "config.eps"),
        ("order=[0, 1]", "order=[1, 0]", "config.order"),
        ("torch.tanh", "torch.relu", "act"),
        ('"zeros"', '"reflect"', "conv.padding_mode"),
        ("2, 2, 1,", "2, 2, 1, bias=False,", "conv.bias"),
    ],
)
def test_a_change_to_what_forward_depends_on_is_named(tmp_path, old, new, named):
    changed = built(tmp_path, SOURCE.replace(old, new))
    assert named in difference(guards_of(built(tmp_path, SOURCE)), Survey(changed))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return x.sin()", '"""Bends."""\n\n        return (  # A comment.\n            x.sin()\n        )'),
        ("bend(self, x)", "bend(self, x: torch.Tensor) -> torch.Tensor"),
        ("x + 5", "x + 6"),
        ('"unused": 0', '"unused": 1'),
        ('name="first", dtype="any"', 'name="second", dtype=None'),
        ('"one"', '"two"'),
    ],
)
def test_comments_formatting_and_unread_settings_do_not_count(tmp_path, old, new):
    changed = built(tmp_path, SOURCE.replace(old, new))
    assert old in SOURCE
    assert difference(guards_of(built(tmp_path, SOURCE)), Survey(changed)) is None


def test_another_python_version_is_judged_by_the_source(tmp_path, monkeypatch):
    guards = guards_of(built(tmp_path, SOURCE))
    monkeypatch.setattr(sys.implementation, "cache_tag", "another")
    assert difference(guards, Survey(built(tmp_path, SOURCE))) is None


def test_code_with_no_source_file_is_judged_by_its_bytecode():
    def typed_in(source):
        exec(source, cell := {"__name__": "__main__"})
        return cell["Layer"]().eval()

    guards = guards_of(typed_in(SOURCE))
    assert difference(guards, Survey(typed_in(SOURCE))) is None
    assert "bend" in difference(guards, Survey(typed_in(SOURCE.replace("sin", "cos"))))


def test_a_users_own_triton_kernel_is_hashed():
    kernel = find("gated.gated_kernel")

    class Launching(nn.Module):
        def forward(self, x):
            return kernel[(1,)](x)

    assert any(key.startswith("source:") and key.endswith("gated_kernel") for key in module_facts(Launching()))


class Config(dict):
    """As in diffusers, each key is an attribute too."""

    def __init__(self, **fields):
        super().__init__(fields)
        vars(self).update(fields)


class Configured(torch.nn.Module):
    def __init__(self, kind=Config, **changes):
        super().__init__()
        self.config = kind(**{"scale": 2, "_shift": 1, "_floor": 0, "_defaults": ["a", "b"]} | changes)

    def forward(self, x):
        return (x * self.config["scale"] + self.config["_shift"]).clamp(self.config._floor)


def test_a_private_field_of_a_config_counts_only_if_the_code_names_it():
    facts = module_facts(Configured())
    assert module_facts(Configured(_defaults=["b", "a"])) == facts
    assert all(module_facts(Configured(**{name: 5})) != facts for name in ("scale", "_shift", "_floor"))
    assert module_facts(Configured(dict, _defaults=[])) != module_facts(Configured(dict))


def test_the_attention_function_that_a_config_selects_is_hashed_and_torch_is_not():
    facts = module_facts(models.llama().model.layers[0])
    assert facts["source:sdpa_attention_forward"]
    assert facts["self_attn.config._attn_implementation"] == "sdpa"
    assert "source:Linear.forward" not in facts
    assert not [key for key in facts if key.endswith(("vocab_size", "name_or_path", "use_cache", "config.dtype"))]


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.config.order.reverse(),
        lambda layer: setattr(layer, "power", 3),
        lambda layer: setattr(type(layer), "power", 3),
        lambda layer: setattr(type(layer), "bend", lambda self, x: x),
        lambda layer: setattr(layer.conv.weight, "data", layer.conv.weight.data.transpose(0, 1)),
        lambda layer: setattr(layer.conv.bias, "data", layer.conv.bias.data[:1]),
        lambda layer: setattr(layer.conv.bias, "data", layer.conv.bias.data[:0]),
        lambda layer: setattr(layer.conv.bias, "data", layer.conv.bias.data[None]),
        lambda layer: setattr(layer.conv.bias, "data", layer.conv.bias.data[:1].expand_as(layer.conv.bias)),
        lambda layer: setattr(layer.conv, "bias", None),
        lambda layer: delattr(layer, "act"),
        lambda layer: layer.add_module("extra", nn.ReLU()),
        lambda layer: layer.bend.__globals__.update(SCALE=5),
    ],
)
def test_the_watch_sees_a_change_but_not_new_values(tmp_path, change):
    layer = built(tmp_path, SOURCE)
    watcher = watch(Survey(layer))
    layer.conv.weight.data.normal_()
    layer(torch.randn(2, 2))
    assert not has_changed(watcher)
    change(layer)
    assert has_changed(watcher)


@pytest.mark.parametrize(
    ("weight", "change"),
    [
        (torch.ones(0, 3), lambda weight: weight.view(3, 0)),
        (torch.ones(4, 1, 6)[..., ::2], lambda weight: weight.as_strided((4, 1, 3), (6, 1, 2))),
    ],
)
def test_the_watch_sees_the_shape_of_an_empty_weight_and_every_stride_of_a_view(weight, change):
    (layer := nn.Identity()).register_buffer("weight", weight)
    watcher = watch(Survey(layer))
    assert not has_changed(watcher)
    layer.weight = change(weight)
    assert has_changed(watcher)


def negated(function):
    return functools.wraps(function)(lambda *args: -function(*args))


@pytest.mark.parametrize(
    ("owner", "name", "replace"),
    [
        (lambda layer: layer.conv, "_conv_forward", negated),
        (lambda layer: nn.Conv1d, "_conv_forward", negated),
        (lambda layer: nn.Conv1d, "_conv_forward", lambda old: functools.partialmethod(negated(old))),
        (lambda layer: nn.functional, "conv1d", negated),
        (lambda layer: nn.functional, "softplus", lambda old: functools.partial(old, beta=2)),
    ],
)
def test_a_part_of_torch_that_the_module_calls_may_not_be_replaced(tmp_path, monkeypatch, owner, name, replace):
    layer = built(tmp_path, SOURCE.replace("x.sin()", "nn.functional.softplus(x)"))
    guards, watcher = guards_of(layer), watch(Survey(layer))
    monkeypatch.setattr(nn.functional, "embedding", negated(nn.functional.embedding))
    assert not has_changed(watcher) and not difference(guards, Survey(layer))
    monkeypatch.setattr(owner(layer), name, replace(getattr(owner(layer), name)))
    assert has_changed(watcher) and difference(guards, Survey(layer))
