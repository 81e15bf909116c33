from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from playbook import Does, functions, on_triton, recorded, rewritten
from torch import nn

from kernelgrove.search.playbook.entries import concatenation, transposes
from kernelgrove.search.playbook.rewrite import rewrite


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


def block(function):
    parts = {"conv": nn.Conv2d(16, 16, 3, padding=1), "other": nn.Conv2d(16, 16, 1), "norm": norm(16)}
    return Does(function, **parts, depthwise=nn.Conv2d(16, 16, 4, padding="same", groups=16), scale=(16,))


def body(module, folder, recipe=None):
    """The printed `forward`, once it was right at two sizes and at a third that it never saw."""
    first, second, third = ((torch.randn(n, 16, side, side + 2),) for n, side in ((2, 6), (3, 9), (5, 11)))
    edit = rewritten(module, first, second, folder=folder, recipe=recipe, at=[third], tolerance=1e-4)
    return edit.candidate.source.partition("def forward")[2]


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.ReLU(inplace=True), "relu"),
        (nn.ReLU6(), "relu6"),
        (nn.Hardswish(inplace=True), "hardswish"),
        (lambda x: x * (x + 3).clamp(0, 6) / 6, "hardswish"),
        (lambda x: x * F.softplus(x).tanh(), "mish"),
        (nn.LeakyReLU(0.1), "leaky_relu_tenth"),
    ],
)
def test_the_norm_the_residual_and_the_activation_go_into_the_convolution(activation, name, tmp_path):
    source = body(block(lambda self, x: activation(self.norm(self.conv(x)).add_(x))), tmp_path)
    assert f'activation="{name}"' in source and "residual=" in source and "self.norm(" not in source


@pytest.mark.parametrize("activation", [lambda x: x.clamp(0, 1e5), nn.LeakyReLU(0.15), nn.Hardtanh(0, 5.9)])
def test_a_near_relative_of_an_activation_is_left_alone(activation, tmp_path):
    assert "activation=" not in body(block(lambda self, x: activation(self.conv(x))), tmp_path)


def test_a_result_that_something_else_reads_ends_the_chain(tmp_path):
    def forward(self, x):
        y = self.conv(x)
        return self.norm(y).relu() * y

    assert "batch_norm(" in body(block(forward), tmp_path)


def test_the_norm_follows_weights_that_change_later(tmp_path):
    module, x = block(lambda self, x: self.norm(self.conv(x))), torch.randn(1, 16, 8, 8)
    code = functions(rewrite(recorded(module, (x,)), "cpp").candidate, tmp_path)
    code.forward(module, x)
    module.norm.running_var.data.mul_(3)
    module.conv.weight.data.neg_()
    torch.testing.assert_close(code.forward(module, x), module(x))


def test_a_gate_upsampling_and_padding_go_into_the_next_convolution(tmp_path):
    def forward(self, x):
        gated = x * self.other(self.norm(x).mean((2, 3), keepdim=True)).sigmoid()
        return self.conv(F.pad(F.interpolate(gated, scale_factor=2.0), (0, 1, 0, 1)))

    source = body(block(forward), tmp_path)
    assert all(text in source for text in ("gate=", "upsample=2", "padding=(1, 2, 1, 2)", "adaptive_avg_pool("))


@pytest.mark.parametrize(
    "before",
    [
        lambda x: F.pad(x, (1,) * 4, value=1.0),
        lambda x: F.pad(x, (1,) * 4, "reflect"),
        nn.Upsample(None, 2, "bilinear"),
    ],
)
def test_other_padding_and_upsampling_are_left_alone(before, tmp_path):
    assert "padding=(1, 1, 1, 1)" in body(block(lambda self, x: self.conv(before(x))), tmp_path)


@pytest.mark.filterwarnings("ignore:Using padding")
def test_a_depthwise_convolution_takes_its_layer_norm_and_the_scale_its_residual(tmp_path):
    def forward(self, x):
        y = F.layer_norm(self.depthwise(x).permute(0, 2, 3, 1), [16], self.scale)
        return x + (self.scale * y.sin()).permute(0, 3, 1, 2)

    source = body(block(forward), tmp_path)
    assert "depthwise_layer_norm(" in source and "scale_add(" in source


@pytest.mark.parametrize("arrange", [lambda x: x, lambda x: x.flatten(2).mT, lambda x: F.max_pool2d(x, 3, 2, 1)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_caller_gets_the_strides_that_it_got_before(arrange, layout, tmp_path):
    module = block(lambda self, x: arrange(self.conv(x)))
    x = torch.randn(2, 16, 5, 7).contiguous(memory_format=layout)
    code = functions(rewrite(recorded(module, (x,)), "cpp").candidate, tmp_path)
    torch.testing.assert_close(code.forward(module, x), module(x), check_stride=True)


def test_a_submodule_that_views_its_input_still_works_on_channels_last(tmp_path):
    head = Does(lambda self, x: x.view(x.size(0), -1).sum(1))
    module = Does(lambda self, x: self.head(self.conv(x)), conv=nn.Conv2d(16, 16, 1), head=head)
    assert "self.head(" not in body(module, tmp_path)


@pytest.mark.parametrize("is_needed_early", [False, True])
def test_adaptive_layer_norm_takes_the_gated_residual_unless_that_is_needed_first(is_needed_early, tmp_path):
    def forward(self, x, branch, condition):
        gate, scale, shift = condition.chunk(3, 1)
        x = x + gate.unsqueeze(1) * branch
        scale = scale * x.mean(1) if is_needed_early else scale
        return F.layer_norm(x, [24], eps=1e-6) * (1 + scale[:, None]) + shift[:, None], x

    edit = rewritten(Does(forward), (*torch.randn(2, 3, 5, 24), torch.randn(3, 72)), folder=tmp_path)
    assert "adaptive_layer_norm" in edit.recipe
    assert ("add_adaptive_layer_norm(" in edit.candidate.source) != is_needed_early


@pytest.mark.parametrize("has_embedding", [False, True])
def test_on_a_gpu_group_norm_gets_its_moments_from_the_convolution(has_embedding, tmp_path):
    def forward(self, x, embedding):
        return F.group_norm(self.conv(x) + embedding[:, :, None, None] if has_embedding else self.conv(x), 4)

    module, arguments = block(forward), (torch.randn(2, 16, 5, 5), torch.randn(2, 16))
    source = on_triton(module, arguments, folder=tmp_path)
    assert "conv_moments(" in source and "moments=" in source and ("residual=" in source) == has_embedding


def test_on_a_gpu_a_dense_block_joins_two_parts_at_a_time_and_its_filters_move_once(tmp_path, monkeypatch):
    def forward(self, x):
        parts = [self.other(x)]
        for _ in range(5):
            parts.append(self.conv(self.norm(torch.cat(parts, 1)[:, -16:])).sin())
        return self.other(F.avg_pool2d(parts[-1], 2))

    for entry in (concatenation, transposes):
        monkeypatch.setattr(entry, "_FEWEST_VALUES", 1)
    source = on_triton(block(forward).half(), (torch.randn(1, 16, 4, 4).half() / 4,), folder=tmp_path)
    assert source.count("concatenate(") == 5 and source.count("taps_first(") == 1
    assert "avg_pool(" in source and "transposed(" in source


def test_a_division_by_one_goes_unless_it_keeps_the_result_apart_from_an_argument(tmp_path):
    assert "/" not in body(block(lambda self, x: (self.conv(x) + x) / 1.0), tmp_path)
    assert rewrite(recorded(Does(lambda self, x: x[0] / 1.0), (torch.randn(2, 3),)), "cpp") is None


def test_layers_that_activate_one_embedding_share_that_and_then_one_product(tmp_path):
    parts = {"first": nn.Linear(8, 8), "second": nn.Linear(8, 4)}
    module = Does(lambda self, x: torch.cat([self.first(F.silu(x)), self.second(F.silu(x))], 1), **parts)
    edit = rewritten(module, (torch.randn(2, 8),), folder=tmp_path)
    assert "merged_projections" in edit.recipe and edit.candidate.source.count("silu(") == 1


def pixels(batch=2):
    return (torch.randn(batch, 16, 3, 4),)


@pytest.mark.parametrize(
    "ending",
    [lambda x, y, w, b: x + torch.addcmul(b, w, y), lambda x, y, w, b: w * y + b + x],
    ids=["addcmul", "signs"],
)
def test_on_a_gpu_a_response_norm_reads_its_input_twice_and_writes_once(ending, tmp_path):
    def forward(self, x):
        x = self.other(x)
        lengths = x.norm(dim=(2, 3), keepdim=True)
        weight = self.scale.view(1, -1, 1, 1)
        return ending(x, x * (lengths / (lengths.mean(1, keepdim=True) + 1e-6)), weight, weight)

    source = on_triton(block(forward), pixels(), folder=tmp_path)
    assert source.count("pointwise(") == 1 and not any(text in source for text in ("addcmul", "scale_add", "x +"))


def test_a_gate_from_a_convolution_across_the_channels_goes_into_the_next_convolution(tmp_path):
    def forward(self, x):
        gate = self.across(x.mean((2, 3)).view(x.shape[0], 1, -1)).sigmoid().view(x.shape[0], -1, 1, 1)
        return self.conv(x * gate.expand_as(x))

    module = Does(forward, across=nn.Conv1d(1, 1, 3, padding=1), conv=nn.Conv2d(16, 8, 1))
    assert "gate=" in on_triton(module, pixels(2), pixels(3), folder=tmp_path, at=[pixels(1)])


def test_the_last_of_three_branches_takes_their_activation(tmp_path):
    source = body(block(lambda self, x: F.relu(self.other(x) + self.conv(x) + self.norm(x))), tmp_path)
    assert 'activation="relu"' in source


def test_a_padding_by_nothing_goes_though_its_source_is_read_again_unless_the_caller_gets_it(tmp_path):
    assert "pad(" not in body(block(lambda self, x: F.pad(x, (0, 0)).sin() * x), tmp_path)
    assert rewrite(recorded(block(lambda self, x: (F.pad(x, (0, 0))[1:], x.sin())), pixels()), "cpp") is None


def test_a_product_applies_a_sigmoid_gate_of_its_own_result(tmp_path):
    module = nn.Sequential(nn.Linear(4, 8), Does(lambda self, x: x * torch.sigmoid(1.702 * x)))
    assert 'activation="quick_gelu"' in on_triton(module, pixels(), folder=tmp_path)


@pytest.mark.parametrize("is_read_twice", [False, True])
def test_on_a_gpu_a_norm_reads_the_parts_of_a_concatenation_that_nothing_else_needs(is_read_twice, tmp_path):
    def forward(self, x):
        joined = torch.cat([first := self.conv(x), self.other(first)], 1)
        return self.norm(joined).relu() * (joined.sin() if is_read_twice else 2)

    module = Does(forward, conv=nn.Conv2d(16, 32, 1), other=nn.Conv2d(32, 16, 1), norm=norm(48))
    source = on_triton(module, pixels(2), pixels(3), folder=tmp_path, at=[pixels(1)])
    assert ("joined_norm(" in source) == ("cat(" not in source) != is_read_twice


def test_a_padding_by_nothing_stays_where_another_layer_pads_by_more():
    module = Does(lambda self, x: F.pad(x.sin(), (self.shift, -self.shift)).cos(), shift=0)
    assert not rewrite(replace(recorded(module, (torch.randn(2, 8),)), indices=("shift",)), "cpp", ["idle_steps"])


def test_a_batch_norm_over_tokens_joins_its_product_with_the_activation_and_the_residual(tmp_path):
    def forward(self, x):
        rows = self.linear(x)
        return x + F.hardswish(self.norm(rows.flatten(0, 1)).reshape_as(rows))

    module = Does(forward, linear=nn.Linear(8, 8), norm=nn.BatchNorm1d(8))
    module.norm.running_mean.normal_()
    first, second, third = ((torch.randn(*sizes, 8),) for sizes in ((2, 5), (3, 4), (1, 1)))
    source = on_triton(module, first, second, folder=tmp_path, at=[third])
    assert "skip=" in source and "hardswish" in source and "linear(" not in source and "flatten" not in source


def test_a_gpu_leaves_tokens_channels_last_through_a_group_norm(tmp_path):
    module = Does(lambda self, x: self.linear(self.norm(x.mT).mT), norm=nn.GroupNorm(2, 8), linear=nn.Linear(8, 8))
    assert ".unsqueeze(2)" in on_triton(module, (torch.randn(2, 5, 8),), folder=tmp_path)


def test_a_padding_that_is_worked_out_from_fixed_sizes_joins_the_convolution(tmp_path):
    module = block(lambda self, x: self.other(F.pad(x, (0, 7 - x.shape[3], 0, 7 - x.shape[2]))))
    assert "F.pad" not in rewritten(module, (torch.randn(2, 16, 6, 5),), folder=tmp_path).candidate.source
    first, second, third = ((torch.randn(2, 16, side, 5),) for side in (6, 4, 3))
    assert "F.pad" in rewritten(module, first, second, folder=tmp_path, at=[third]).candidate.source
