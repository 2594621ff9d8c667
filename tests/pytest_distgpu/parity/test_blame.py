"""A report says only what the evidence shows, and gives a fix that then passes."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from pytest_distgpu import (
    ParityError,
    RankFailure,
    assert_parity,
    assert_partitioned,
    record_collectives,
    run,
)
from pytest_distgpu._parity.compare import difference

on_two = pytest.mark.world_size(2, device="cpu")


def report_for(*arguments, **options):
    with pytest.raises(ParityError) as caught:
        assert_parity(*arguments, **options)
    return " ".join(str(caught.value).split())


class Classifier(nn.Linear):
    """Softmax ignores `shift`, whose gradient is all rounding, so each step gets a second look."""

    def __init__(self):
        super().__init__(4, 3)
        self.shift = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return super().forward(x) + self.shift


def own_tokens(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def all_tokens(model, batch):
    count = (batch[1] != -100).sum()
    dist.all_reduce(count)
    total = F.cross_entropy(model(batch[0]), batch[1], reduction="sum")
    return total * dist.get_world_size() / count


@on_two
def test_a_mean_over_a_ranks_own_tokens_is_the_bug_and_the_fix_passes(with_comms):
    def by_hand(module, batch):
        loss = all_tokens(module, batch)
        loss.backward()
        return loss

    def wrong_forward(model):
        model.register_forward_hook(lambda module, inputs, y: 2 * y)
        return DDP(model)

    torch.manual_seed(0)
    for labels in ([0, 1, 2, 0, 1, -100, -100, -100], [0, 1, 2, 0, -100, -100, -100, -100]):
        batches = [(torch.randn(8, 4), torch.tensor(labels)) for _ in range(3)]
        report = report_for(Classifier(), DDP, batches, own_tokens)
        assert "The bug is in the loss" in report
        assert "count over all ranks" in report
        assert_parity(Classifier(), DDP, batches, all_tokens)
        assert_parity(Classifier(), DDP, batches, own_tokens, forward_backward=by_hand)
        report = report_for(Classifier(), wrong_forward, batches, all_tokens)
        assert report.endswith("first that differs: the model itself")
        assert "data_parallel" not in report

    batches = torch.randn(1, 8, 4)
    assert "it is a sum" in report_for(nn.Linear(4, 3), DDP, batches, lambda m, x: m(x).sum())
    report = report_for(nn.Linear(4, 3), DDP, batches, lambda m, x: m(x).logsumexp(0).mean())
    assert "The samples of a batch affect each other, as in" in report


@on_two
def test_only_the_models_own_collectives_are_recorded(with_comms):
    def forward_backward(module, batch):
        loss = module(batch).square().mean()
        loss.backward()
        module.weight.grad /= 2
        dist.all_reduce(module.weight.grad)
        return loss

    torch.manual_seed(0)
    model, batches = nn.Linear(4, 3, bias=False), torch.arange(32.0).view(2, 4, 4) / 32
    options = {"forward_backward": forward_backward, "max_norm": 100}
    with record_collectives() as calls:
        assert_parity(model, lambda m: m, batches, lambda m, x: m(x).square().mean(), **options)
        assert_partitioned([with_comms.rank])
    assert [call.op for call in calls] == ["all_reduce"] * 2


def test_a_report_shows_none_of_its_own_collectives():
    def work(comms):
        dist.barrier()
        model, batches = nn.Linear(4, 3), torch.arange(16.0).view(1, 4, 4)
        assert_parity(model, DDP, batches, lambda m, x: m(x).mean())
        dist.all_reduce(torch.ones(1 + comms.rank))

    with pytest.raises(RankFailure, match="Last calls that agreed") as caught:
        run(work, world_size=2, device="cpu")
    assert "all_reduce(float32[15]" in str(caught.value)  # DDP's bucket
    assert "all_gather" not in str(caught.value)


def from_the_other_rank(module, inputs, y):
    parts = [torch.empty_like(y) for _ in range(2)]
    dist.all_gather(parts, y.detach())
    return y + (parts[1 - dist.get_rank()] - y.detach())


@on_two
def test_outputs_that_are_right_only_when_pooled_do_not_agree(with_comms):
    def changed(hook):
        def parallelize(model):
            model[1].register_forward_hook(hook)
            return model

        return parallelize

    def mse(model, batch):
        return F.mse_loss(model(batch[0]), batch[1])

    def other_half(module, batch):
        """Each rank takes half of the sequence, but not the half of its targets."""
        inputs, targets = (tensor.chunk(2, 1) for tensor in batch)
        loss = mse(module, (inputs[1 - with_comms.rank], targets[with_comms.rank]))
        loss.backward()
        return loss

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh())
    batches = [(torch.randn(4, 2, 4), torch.randn(4, 2, 4))]
    misplaced = (
        "agrees: '0' first that differs: '1', whose values are all there, but on other ranks"
    )
    assert misplaced in report_for(model, changed(from_the_other_rank), batches, mse)

    twice = changed(lambda module, inputs, y: y.chunk(2, -1)[with_comms.rank].repeat(1, 1, 2))
    assert misplaced in report_for(model, twice, batches, mse, data_parallel=False)

    options = {"data_parallel": False, "forward_backward": other_half}
    report = report_for(model, lambda model: model, batches, mse, **options)
    assert "compared in any order. Check that each has its own part" in report


@pytest.mark.parametrize(
    ("expected", "factor", "is_given"),
    [
        ([0.3, -0.3], 1.0013, False),
        ([0.3, 0.7], 1.0013, False),
        ([0.3, -0.3, 0.3, 0, 0, 0], 1.0013, False),
        ([0.3, 0.7, -0.2, 0.1], 1.0013, True),
        ([0.3, -0.3], 2, True),
        ([0.3, -0.3], 1 / 3, True),
        ([0.3, -0.3], 1.0002, False),
    ],
)
def test_a_factor_is_given_only_if_chance_would_not(expected, factor, is_given):
    expected = torch.tensor(expected)
    assert ("times what it should be" in difference(factor * expected, expected, 1e-6)) is is_given
