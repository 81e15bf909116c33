import copy
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kernelgrove.search.playbook.kernels.loss_training_cpu import deferred_logits

LABELS = torch.arange(12).view(2, 6) * 3


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def plain(logits, **options):
    return F.cross_entropy(logits.float().view(-1, 40), LABELS.flatten(), **options)


def changed_in_place(logits):
    copied, view = logits[:, 1:].contiguous(), logits.view(-1, 40)
    logits.mul_(2)
    return copied.square().mean() + F.cross_entropy(view, LABELS.flatten())


FUSED = {
    "flattened": plain,
    "shifted": lambda z: nn.CrossEntropyLoss()(z[..., :-1, :].contiguous().flatten(0, 1), LABELS[:, 1:].flatten()),
    "scaled for accumulation": lambda z: plain(z) / 4,
    "taken twice": lambda z: plain(z, reduction="sum") + plain(z, ignore_index=3),
}
COMPUTED = {
    "smoothed": lambda z: plain(z, label_smoothing=0.1),
    "weighted": lambda z: plain(z, weight=torch.arange(40.0)),
    "classes second": lambda z: F.cross_entropy(z.transpose(1, 2), LABELS),
    "some classes": lambda z: F.cross_entropy(z[..., :36].reshape(-1, 36), LABELS.flatten()),
    "rows of another length": lambda z: F.cross_entropy(z.view(-1, 80), LABELS[0]),
    "with a second loss": lambda z: plain(z) + z.logsumexp(-1).square().mean(),
    "changed in place": changed_in_place,
    "given to an autograd function": lambda z: plain(Doubled.apply(z.float())),
    "in a list": lambda z: torch.cat([z, z]).square().mean(),
}


@pytest.fixture
def operands():
    return [torch.randn(shape, requires_grad=True) for shape in ((2, 6, 8), (40, 8), (40,))]


@pytest.mark.parametrize("use", FUSED | COMPUTED)
def test_every_use_has_the_values_and_gradients_of_real_logits(operands, use):
    logits = deferred_logits(*operands)
    ours, theirs = ((FUSED | COMPUTED)[use](each) for each in (logits, F.linear(*operands)))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, operands) for loss in (ours, theirs)))
    assert logits.form.head.is_real == (use in COMPUTED)


def test_logits_read_after_the_optimizers_step_are_those_from_before_it(operands):
    logits, expected = deferred_logits(*operands), F.linear(*operands)
    plain(logits).backward()
    torch.optim.SGD(operands, lr=1).step()
    torch.testing.assert_close(logits.detach(), expected)


def test_unused_logits_outlive_an_update_that_leaves_no_trace(operands):
    hidden = operands[0] * 2
    logits, expected = deferred_logits(hidden, *operands[1:]), F.linear(hidden, *operands[1:])
    hidden.sum().backward()
    operands[1].data.add_(1)
    torch.testing.assert_close(logits.detach(), expected)


def test_logits_that_nobody_holds_are_forgotten_before_the_backward(operands):
    head = weakref.ref((logits := deferred_logits(*operands)).form.head)
    loss = plain(logits)
    del logits
    assert head() is None
    loss.backward()


def test_logits_that_can_no_longer_be_computed_raise(operands):
    logits = deferred_logits(*operands)
    with torch.no_grad():
        operands[1].add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        logits.sum()


@pytest.mark.parametrize(
    "write",
    [lambda x, weight, bias: weight.neg_(), lambda x, weight, bias: weight[7, 3].add_(0.1), lambda x, _, b: b.zero_()],
)
def test_a_write_that_leaves_no_trace_is_still_noticed(operands, write):
    read, scored = deferred_logits(*operands), deferred_logits(*operands)
    write(*(tensor.data for tensor in operands))
    with pytest.raises(RuntimeError, match="changed in place"):
        read.sum()
    assert plain(scored).isnan()


def test_the_gradient_of_the_logits_is_given_if_asked_for_in_time(operands):
    early, late = deferred_logits(*operands), deferred_logits(*operands)
    early.retain_grad()
    (plain(early) + plain(late)).backward()
    assert early.grad.abs().sum() > 0
    with pytest.raises(RuntimeError, match="before the loss"):
        late.retain_grad()
    with pytest.raises(RuntimeError, match="before the loss"):
        torch.autograd.grad(plain(late) + late.square().sum(), late)


def test_logits_that_get_no_backward_outlast_the_step_after_another_call(operands):
    old, expected = deferred_logits(*operands), F.linear(*operands)
    plain(deferred_logits(*operands)).backward()
    operands[1].data.add_(1)
    torch.testing.assert_close(old.detach(), expected)


def test_the_stand_in_prints_and_converts_as_a_tensor_does(operands):
    expected = F.linear(*operands)
    assert repr(deferred_logits(*operands)) == repr(expected)
    assert deferred_logits(*operands).tolist() == expected.tolist()
    assert torch.equal(pickle.loads(pickle.dumps(deferred_logits(*operands))), expected)
    assert torch.equal(copy.deepcopy(deferred_logits(*operands).detach()), expected)


def test_a_compiled_loss_takes_the_stand_in(operands):
    torch.compiler.reset()
    ours, theirs = torch.compile(plain, backend="aot_eager")(deferred_logits(*operands)), plain(F.linear(*operands))
    torch.testing.assert_close(*(torch.autograd.grad(loss, operands) for loss in (ours, theirs)))


def test_with_every_label_ignored_the_loss_is_nan_and_the_gradients_zero(operands):
    loss = F.cross_entropy(deferred_logits(*operands).view(-1, 40), torch.full((12,), -100))
    assert loss.isnan()
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, operands))


def test_a_label_that_names_no_class_gives_nan(operands):
    assert F.cross_entropy(deferred_logits(*operands).view(-1, 40), torch.full((12,), 40)).isnan()
