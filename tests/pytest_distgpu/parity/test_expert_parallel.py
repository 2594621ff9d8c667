"""A mixture of experts: each rank has some samples and some experts, joined by all-to-all."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from pytest_distgpu import ParityError, assert_parity

pytestmark = pytest.mark.world_size(2, device="cpu")

EXPERTS = 4


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(4, EXPERTS)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(EXPERTS))

    def forward(self, x):
        gate, choice = self.router(x).softmax(-1).max(-1)
        order = choice.argsort(stable=True)
        y = self.run_experts(x[order], choice.bincount(minlength=EXPERTS))
        return y[order.argsort()] * gate[:, None]

    def run_experts(self, x, counts):
        parts = x.split(counts.tolist())
        return torch.cat([self.experts[i % len(self.experts)](p) for i, p in enumerate(parts)])


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, received, sent):
        ctx.sizes = sent, received
        result = x.new_empty(sum(received), x.shape[1])
        dist.all_to_all_single(result, x.contiguous(), received, sent)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, *ctx.sizes), None, None


class ParallelMixture(Mixture):
    def __init__(self, mixture, fault):
        nn.Module.__init__(self)
        self.size, self.fault = dist.get_world_size(), fault
        each = EXPERTS // self.size
        self.router = mixture.router
        self.experts = mixture.experts[dist.get_rank() * each :][:each]  # numbered from 0 again

    def run_experts(self, x, counts):
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts)
        sent, received = (c.view(self.size, -1).sum(1).tolist() for c in (counts, arriving))
        y = super().run_experts(AllToAll.apply(x, received, sent), arriving)
        y = AllToAll.apply(y, sent, received)
        if self.fault == "returned_in_the_wrong_order":
            return torch.cat(y.split(sent)[::-1])
        return y


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def train(fault=None):
    def parallelize(model):
        model[1] = ParallelMixture(model[1], fault)
        return model

    def forward_backward(module, batch):
        loss = loss_fn(module, batch)
        loss.backward()
        for name, parameter in module.named_parameters():
            if "experts" not in name or fault == "experts_reduced_with_the_rest":
                dist.all_reduce(parameter.grad)
            if "experts" not in name or fault != "experts_scaled_by_their_own_group":
                parameter.grad /= dist.get_world_size()
        return loss.item()

    torch.manual_seed(0)
    assert_parity(
        nn.Sequential(nn.Linear(4, 4), Mixture(), nn.Linear(4, 2)),
        parallelize,
        [(3 * torch.randn(32, 4), torch.randn(32, 2)) for _ in range(3)],
        loss_fn,
        optimizer=torch.optim.AdamW,
        forward_backward=forward_backward,
    )


@pytest.mark.world_size(2, 4, device="cpu")
def test_a_mixture_of_experts_passes(with_comms):
    train()


FAULTS = {
    "experts_reduced_with_the_rest": r"the gradient of '1.experts.3.bias' [^\n]* on rank 1\n"
    r".*this rank holds it in '1.experts.1.bias'",
    "experts_scaled_by_their_own_group": r"the gradient of '1.experts.3.bias'.* is 2 times",
    "returned_in_the_wrong_order": r"the loss.*agrees: +'1.experts.3', [^\n]*an expert\n"
    r" +first that differs: +'1'",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_located(with_comms, fault):
    with pytest.raises(ParityError, match=f"(?s)^step 1: {FAULTS[fault]}") as caught:
        train(fault)
    assert "data_parallel" not in str(caught.value)
