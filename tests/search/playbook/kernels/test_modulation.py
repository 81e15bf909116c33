import pytest
import torch
import torch.nn.functional as F
from kernel_backends import DTYPES, LAYOUTS, assert_near


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("factor_shape", [(21, 1, 1), (2, 21, 1, 1)])
def test_an_image_is_scaled_by_channel(launch, layout, factor_shape):
    x, addend = torch.randn(2, 21, 3, 5).contiguous(memory_format=layout), torch.randn(2, 21, 3, 5)
    factor = torch.randn(factor_shape)
    assert_near(launch("modulation.scale_add", x, factor, addend, "relu"), (x.double() * factor + addend).relu())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_of_any_layout_are_scaled_and_normalised(launch, layout):
    x, (scale, shift) = LAYOUTS[layout](600, torch.float32), torch.randn(2, 600)
    assert_near(launch("modulation.scale_add", x, scale, None), x.double() * scale)
    result = launch("modulation.adaptive_layer_norm", x, scale, shift, 0.0, 1e-6)
    assert_near(result, F.layer_norm(x.double(), [600], eps=1e-6) * scale + shift)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_item_has_its_own_gate_scale_and_shift(launch, dtype):
    x, branch = (torch.randn(2, 3, 5, 70) + 2).to(dtype)
    gate, scale, shift = torch.randn(3, 1, 210).to(dtype).chunk(3, -1)
    normed, summed = launch("modulation.add_adaptive_layer_norm", x, gate, branch, scale, shift, 1.0, 1e-6)
    total = x.double() + gate.double() * branch
    assert_near(summed, total, dtype)
    assert_near(normed, F.layer_norm(total, [70], eps=1e-6) * (1 + scale.double()) + shift, dtype)
