import math

import pytest
import torch
from torch import nn

from kernelgrove.core.recording import Call, Recording
from kernelgrove.core.verify.stage import Inputs, State
from kernelgrove.core.verify.trials import Trial, plan

TRIALS = plan(1, thorough=True)
PAST = torch.ones(8, 8).tril()
MASKS = {
    "boolean": PAST.bool(),
    "ones and zeros": PAST,
    "whole numbers": PAST.long(),
    "minus infinity": PAST.log(),
    "the lowest float": (1 - PAST) * torch.finfo().min,
    "expanded": PAST.log().expand(2, 8, 8),
}


def filled(*args):
    inputs = Inputs(Call((torch.randn(8, 8), *args)), "cpu")
    return [[arg.clone() for arg in inputs.fill(trial).args[1:]] for trial in TRIALS]


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_varies_but_hides_as_much_of_each_row(mask):
    masks = [each for (each,) in filled(mask)]
    assert all(torch.equal(each.sort().values, mask.sort().values) for each in masks)
    assert not all(torch.equal(each, mask) for each in masks)


def test_a_bias_keeps_its_masked_entries():
    bias = torch.randn(8, 8) + PAST.log()
    assert all(torch.equal(each == -math.inf, PAST == 0) for (each,) in filled(bias))


def test_indices_offsets_and_positions_stay_valid():
    indices, offsets = torch.randperm(9), torch.tensor([0, 3, 3, 8])
    for ours, our_offsets, positions in filled(indices, offsets, torch.arange(4, 8)):
        assert sorted(ours.tolist()) == list(range(9))
        assert torch.equal(our_offsets, offsets)
        assert positions.tolist() in ([4, 5, 6, 7], [3, 4, 5, 6])


def test_views_keep_their_strides_and_their_shared_storage():
    query, key = torch.randn(4, 16).chunk(2, 1)
    for trial in TRIALS:
        ours, theirs = Inputs(Call((query, key)), "cpu").fill(trial).args
        assert (ours.stride(), theirs.data_ptr() - ours.data_ptr()) == ((16, 1), 32)
        assert torch.equal(ours, query) == (trial.values == "recorded")


def test_variances_stay_positive_and_the_recorded_weights_come_back():
    module, seen = nn.BatchNorm1d(32), set()
    state = State(Recording(module, ()), "cpu")
    for trial in TRIALS:
        state.fill(trial)
        assert module.running_var.min() > 0
        seen.add(module.running_mean.sum().item())
    assert len(seen) == 5
    state.fill(Trial())
    assert module.weight.tolist() == module.running_var.tolist() == [1] * 32
