import pytest
import torch
from kernel_backends import ACTIVATIONS, DTYPES, LAYOUTS, Backend, assert_near, same_order


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_halves_of_a_merged_projection_are_gated(launch, activation, dtype):
    gate, up = (torch.randn(2, 2 * 1100) * 3).to(dtype).chunk(2, -1)
    expected = ACTIVATIONS[activation](gate.double()) * up.double()
    assert_near(launch("gated.gated", gate, up, activation), expected, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_saturate_and_keep_nan(launch, activation):
    gate = torch.tensor([-1e18, -6e4, -200, -89, -15, -1e-20, 0, 1e-20, 15, 89, 200, 6e4, 1e18, torch.nan])
    result = launch("gated.gated", gate, torch.ones_like(gate), activation)
    torch.testing.assert_close(
        result, ACTIVATIONS[activation](gate.double()).float(), rtol=1e-5, atol=1e-18, equal_nan=True
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_result_has_the_layout_that_eager_gives(launch, layout):
    gate, up = LAYOUTS[layout](20, torch.float32), LAYOUTS[layout](20, torch.float32)
    result = launch("gated.gated", gate, up, "relu")
    assert torch.equal(result, gate.relu() * up)
    assert same_order(result, gate.relu() * up)


def test_one_gate_for_a_whole_row_broadcasts(launch):
    gate, up = torch.randn(5, 1), torch.randn(5, 12)
    assert_near(launch("gated.gated", gate, up, "sigmoid"), gate.double().sigmoid() * up)


def test_an_unknown_activation_is_refused(launch):
    with pytest.raises(ValueError, match="Unknown activation 'swish'"):
        launch("gated.gated", torch.ones(2), torch.ones(2), "swish")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("factor", [1.0, 1.5, 0.3337])
def test_cpp_converts_and_rounds_every_half_value_as_torch_does(dtype, factor):
    values = torch.arange(-32768, 32768, dtype=torch.int16).view(dtype)
    up = torch.full_like(values, factor)
    torch.testing.assert_close(
        Backend("cpp")("gated.gated", values, up, "identity"), values * up, rtol=0, atol=0, equal_nan=True
    )
