import pytest
import torch
import torch.nn.functional as F
from playbook import Does, functions, on_triton, recorded, rewritten
from torchvision.models.swin_transformer import SwinTransformerBlock, SwinTransformerBlockV2

from kernelgrove.profiling.simulator import interpreting
from kernelgrove.search.playbook.rewrite import rewrite


def shifted(self, q, k, v, mask):
    scores = (q * 0.3) @ k.transpose(-2, -1) + self.bias
    scores = scores.view(-1, 3, 2, 9, 9) + mask.unsqueeze(1).unsqueeze(0)
    return scores.view(-1, 2, 9, 9).softmax(-1) @ v


def windows(images):
    return (*torch.randn(3, 3 * images, 2, 9, 8), -100.0 * (torch.rand(3, 9, 9) < 0.3))


def test_scores_that_are_regrouped_for_the_shift_mask_are_fused_for_any_batch(tmp_path):
    edit = rewritten(Does(shifted, bias=(1, 2, 9, 9)), windows(2), windows(3), folder=tmp_path, at=[windows(5)])
    assert "attention" in edit.recipe and "softmax" not in edit.candidate.source


def test_a_gpu_reads_the_shift_mask_without_copying_it_for_each_image(tmp_path):
    module, arguments = Does(shifted, bias=(1, 2, 9, 9)), windows(4)
    edit = rewrite(recorded(module, windows(2), windows(3)), "triton")
    assert "window_attention" in edit.recipe and "regrouped" not in edit.candidate.source
    with interpreting():
        torch.testing.assert_close(functions(edit.candidate, tmp_path).forward(module, *arguments), module(*arguments))


@pytest.mark.parametrize("beta", [0, 0.5])
def test_scores_from_baddbmm_are_fused(beta, tmp_path):
    def forward(self, q, k, v, bias, mask):
        scores = bias.baddbmm(batch1=q, batch2=k.transpose(1, 2), beta=beta, alpha=0.25)
        return torch.bmm((scores.view(2, 3, 7, -1) + mask).softmax(-1).view(6, 7, -1), v)

    arguments = (*torch.randn(3, 6, 7, 8), torch.randn(6, 1, 7), torch.randn(2, 1, 7, 7))
    assert "attention" in rewritten(Does(forward), arguments, folder=tmp_path).recipe


def test_a_reshape_that_mixes_queries_and_keys_is_not_taken_for_a_regrouping():
    module = Does(lambda self, q, k, v: (q @ k.mT).view(2, 2, 2, 8).softmax(-1).view(2, 2, 4, 4) @ v)
    assert rewrite(recorded(module, torch.randn(3, 2, 2, 4, 8)), "cpp", ["attention"]) is None


@pytest.mark.parametrize("size", [(8, 12), (6, 8)])
def test_shifted_windows_need_no_roll_mask_or_lookup_at_any_batch(size, tmp_path):
    first, second, third = ((torch.randn(batch, *size, 16),) for batch in (2, 3, 1))
    source = on_triton(SwinTransformerBlock(16, 2, [4, 4], [2, 2]), first, second, folder=tmp_path, at=[third])
    assert "fill=-100.0" in source and "index=" in source and "roll" not in source and "new_zeros" not in source


def windowed(between=lambda x: x, back=(1, 1)):
    def forward(self, x, mask):
        cut = x.roll((-1, -1), (1, 2)).view(-1, 2, 2, 2, 2, 8).transpose(2, 3).reshape(-1, 4, 8)
        q, k, v = between(self.qkv(cut)).view(-1, 4, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        scores = ((q @ k.mT + self.bias).view(-1, 4, 2, 4, 4) + mask[None, :, None]).view(-1, 2, 4, 4)
        rows = self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(-1, 4, 8))
        return rows.view(-1, 2, 2, 2, 2, 8).transpose(2, 3).reshape(-1, 4, 4, 8).roll(back, (1, 2))

    return Does(forward, qkv=torch.nn.Linear(8, 24), out=torch.nn.Linear(8, 8), bias=(1, 2, 4, 4))


@pytest.mark.parametrize(
    ("module", "is_taken"),
    [(windowed(), True), (windowed(back=(1, 0)), False), (windowed(lambda x: x.roll(1, 1)), False)],
)
def test_windows_are_left_alone_unless_every_pixel_returns_to_its_place(module, is_taken, tmp_path):
    source = on_triton(module, (torch.randn(2, 4, 4, 8), torch.randn(4, 4, 4)), folder=tmp_path)
    assert ("roll" not in source) == is_taken


def test_cosine_attention_in_shifted_windows_normalises_inside_the_kernel(tmp_path):
    source = on_triton(SwinTransformerBlockV2(16, 2, [4, 4], [2, 2]), (torch.randn(1, 8, 8, 16),), folder=tmp_path)
    assert "cosine=" in source and not any(text in source for text in ("normalize", "pad(", "roll", "softmax"))


def test_a_factor_for_each_query_stays_with_the_scores(tmp_path):
    def forward(self, q, k, v):
        return (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * self.factor + self.bias).softmax(-1) @ v

    assert "cosine" not in on_triton(
        Does(forward, factor=(2, 1), bias=(2, 2)), torch.randn(3, 1, 2, 2, 8), folder=tmp_path
    )


@pytest.mark.parametrize(("bias", "is_taken"), [((1, 2, 4, 4), True), ((3, 2, 4, 4), False)])
def test_windows_in_a_dimension_of_their_own_are_fused_if_they_share_their_bias(bias, is_taken, tmp_path):
    def forward(self, q, k, v):
        scores = torch.einsum("BGHID,BGHJD->BGHIJ", q, k * 0.3) + self.bias
        return torch.einsum("BGHIJ,BGHJD->BGHID", scores.softmax(-1), v)

    first, second, third = (tuple(torch.randn(3, batch, 3, 2, 4, 8)) for batch in (2, 3, 1))
    source = on_triton(Does(forward, bias=bias), first, second, folder=tmp_path, at=[third])
    assert ("einsum" not in source) == is_taken


@pytest.mark.parametrize("name", ["Swin", "Swinv2"])
def test_windows_with_three_projections_and_a_mask_that_is_copied_for_each_image_stay_in_place(name, tmp_path):
    import transformers

    config = getattr(transformers, f"{name}Config")(
        image_size=16, embed_dim=16, depths=[2], num_heads=[2], window_size=2
    )
    block = getattr(transformers, f"{name}Model")(config).encoder.layers[0].blocks[1]
    first, second = ((torch.randn(batch, 16, 16),) for batch in (1, 2))
    module = Does(lambda self, x: self.block(x, (4, 4))[0], block=block)
    source = on_triton(module, first, second, folder=tmp_path)
    assert "fill=" in source and not any(text in source for text in ("roll", "arange", "normalize"))
    assert ("post_norm" in source) == (name == "Swinv2")


def test_a_mask_that_is_repeated_for_each_window_is_not_taken_for_one_that_is_repeated_for_each_image(tmp_path):
    def forward(self, q, k, v):
        spread = self.mask[:, None].expand(-1, len(q) // 3, -1, -1, -1).reshape(-1, 1, 9, 9)
        return F.scaled_dot_product_attention(q, k, v, self.bias + spread)

    module = Does(forward, bias=(1, 2, 9, 9), mask=(3, 1, 9, 9))
    assert "window_attention" in on_triton(module, windows(2)[:3], folder=tmp_path)


def test_windows_that_are_spread_over_the_image_as_a_grid_stay_in_place(tmp_path):
    def forward(self, x):
        cut = x.view(-1, 2, 3, 4, 2, 8).permute(0, 2, 4, 1, 3, 5).reshape(-1, 8, 8)
        q, k, v = self.qkv(cut).view(-1, 8, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        rows = self.out(F.scaled_dot_product_attention(q, k, v, self.bias).transpose(1, 2).reshape(-1, 8, 8))
        return rows.view(-1, 3, 2, 2, 4, 8).permute(0, 3, 1, 4, 2, 5).reshape(-1, 6, 8, 8)

    module = Does(forward, qkv=torch.nn.Linear(8, 24), out=torch.nn.Linear(8, 8), bias=(1, 2, 8, 8))
    assert "grid=True" in on_triton(module, (torch.randn(2, 6, 8, 8),), folder=tmp_path)


@pytest.mark.parametrize("leading", [(), (2, 2)])
def test_fused_attention_of_another_rank_reaches_the_kernel(leading, tmp_path):
    module = Does(lambda self, q, k, v: F.scaled_dot_product_attention(q, k, v))
    first, second = ((*torch.randn(3, batch, *leading, 5, 8).half(),) for batch in (2, 3))
    assert "scaled_dot_product" not in on_triton(module, first, second, folder=tmp_path)
