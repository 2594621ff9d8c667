"""assert_parity can fail: a small sharding wrapper is correct, until one fault is planted in it."""

import contextlib
import functools
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from pytest_distgpu import ParityError, assert_parity

pytestmark = pytest.mark.world_size(2, device="cpu")

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.05),
    "adam": functools.partial(torch.optim.Adam, lr=1e-3),
}


class Net(nn.Module):
    """Sizes that two ranks do not divide, and a tied, a frozen and an unused parameter."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 5)
        self.hidden = nn.Linear(5, 5)
        self.head = nn.Linear(5, 7)
        self.head.weight = self.embed.weight
        self.frozen = nn.Parameter(torch.rand(5) + 0.5, requires_grad=False)
        self.unused = nn.Parameter(torch.randn(3))

    def forward(self, tokens):
        return self.head(self.hidden(self.embed(tokens)).tanh() * self.frozen)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, shard, wrapper, name):
        ctx.wrapper, ctx.parameter_name = wrapper, name
        return wrapper.for_forward(name, shard)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.wrapper.reduce(ctx.parameter_name, gradient), None, None


class Sharded(nn.Module):
    """Each rank keeps one padded slice of each flattened parameter."""

    def __init__(self, model, fault=None):
        super().__init__()
        self.fault, self.syncing, self.pending, self.cache = fault, True, {}, {}
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.inner = [model]  # not a submodule: the optimizer must see only the shards
        self.shapes, self.shards = {}, {}
        for name, parameter in model.named_parameters(remove_duplicate=fault != "untied"):
            if fault != "no_broadcast":
                dist.broadcast(parameter.data, src=0)
            trains = parameter.requires_grad or fault == "thawed"
            self.shapes[name] = parameter.shape
            self.shards[name] = nn.Parameter(self.own_part(parameter.data), trains)
        self.registered = nn.ParameterList(self.shards.values())

    def own_part(self, tensor, padding=0.0, shift=0):
        padded = F.pad(tensor.flatten(), (0, -tensor.numel() % self.size), value=padding)
        return padded.chunk(self.size)[(self.rank + shift) % self.size].clone()

    def gather(self, name, shard):
        parts = [torch.empty_like(shard) for _ in range(self.size)]
        dist.all_gather(parts, shard.detach())
        return torch.cat(parts)[: self.shapes[name].numel()].view(self.shapes[name])

    def for_forward(self, name, shard):
        if self.fault == "stale_shard" and self.rank == 1:
            shard = self.cache.setdefault(name, shard.detach().clone())
        whole = self.gather(name, shard)
        if self.fault == "stale_gather" and self.rank == 1:
            return self.cache.setdefault(name, whole).clone()
        return whole

    def forward(self, tokens):
        whole = {name: Gather.apply(shard, self, name) for name, shard in self.shards.items()}
        tied = self.fault != "untied"
        if self.fault == "zeros_for_unused":
            self.shards["unused"].grad = torch.zeros_like(self.shards["unused"])
        return torch.func.functional_call(self.inner[0], whole, tokens, tie_weights=tied)

    def reduce(self, name, gradient):
        fault = self.fault
        take = self.pending.get if fault == "accumulator_not_cleared" else self.pending.pop
        total = gradient + take(name, 0)
        if not self.syncing:
            if fault != "no_sync_drops":
                self.pending[name] = total
            return None
        if fault == "rank_left_out" and self.rank == 1:
            total.zero_()
        if fault == "reduced_in_half":
            total = total.half().float()
        if fault == "no_reduction" or (fault == "last_bucket_lost" and name == "head.bias"):
            total *= self.size
        else:
            dist.all_reduce(total, dist.ReduceOp.MAX if fault == "wrong_op" else dist.ReduceOp.SUM)
        total /= {"summed": 1, "divided_twice": self.size**2}.get(fault, self.size)
        if name == "hidden.bias":
            total *= 1.005 if fault == "half_a_percent" else 1
            total[-1] *= {"remainder_dropped": 0, "nan": torch.nan}.get(fault, 1)
        padding = 0.5 if fault == "padding_in_norm" else 0.0
        return self.own_part(total, padding, shift=fault == "wrong_offset")

    @contextlib.contextmanager
    def no_sync(self):
        self.syncing = False
        yield
        self.syncing = True

    def clip_grad_norm_(self, max_norm):
        gradients = [shard.grad for shard in self.shards.values() if shard.grad is not None]
        squares = sum(gradient.square().sum() for gradient in gradients)
        if self.fault != "local_norm":
            dist.all_reduce(squares)
        if not (self.fault == "clipped_on_one_rank" and self.rank):
            for gradient in gradients:
                gradient *= (max_norm / (squares.sqrt() + 1e-6)).clamp(max=1)
        return squares.sqrt()

    def parameters(self):
        if self.fault == "optimizer_holds_copies":
            return [nn.Parameter(shard.detach().clone()) for shard in self.shards.values()]
        return super().parameters()

    def parity_state(self):
        return {
            name: (self.gather(name, p), None if p.grad is None else self.gather(name, p.grad))
            for name, p in self.shards.items()
        }


def train(fault, optimizer):
    batches = [torch.randint(7, (6, 2)) for _ in range(6)]
    assert_parity(
        Net(),
        functools.partial(Sharded, fault=fault),
        batches,
        lambda model, batch: F.cross_entropy(model(batch[:, 0]), batch[:, 1]),
        optimizer=OPTIMIZERS[optimizer],
        accumulate=2,
        max_norm=0.5,
    )


@pytest.mark.world_size(1, 2, 3, device="cpu")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_wrapper_passes_without_a_fault(with_comms, optimizer):
    train(None, optimizer)


FAULTS = {
    "no_broadcast": r"step 0 \(before training\): the weight 'frozen'.*torch.manual_seed",
    "no_reduction": r"step 1: the gradient of 'head.bias'",
    "last_bucket_lost": r"step 1: the gradient of 'head.bias'",
    "rank_left_out": r"step 1: the gradient of 'head.bias'",
    "wrong_op": r"step 1: the gradient of 'head.bias'",
    "summed": r"step 1: the gradient of 'head.bias'.* is 2 times",
    "divided_twice": r"step 1: the gradient of 'head.bias'.* is 0.5 times",
    "half_a_percent": r"step 1: the gradient of 'hidden.bias'.* = 0.5%.* is 1.005 times",
    "reduced_in_half": r"step 1: the gradient of 'head.bias'",
    "wrong_offset": r"step 1: the gradient of 'head.bias'",
    "remainder_dropped": r"step 1: the gradient of 'hidden.bias'.*1 of 5 elements.* at \[4\]",
    "nan": r"step 1: the gradient of 'hidden.bias'.*wrapped: nan",
    "untied": r"step 1: the gradient of 'embed.weight'",
    "thawed": r"step 1: the gradient of 'frozen'.*one process: None",
    "zeros_for_unused": r"step 1: the gradient of 'unused'.*wrapped: zeros; one process: None",
    "no_sync_drops": r"step 1: the gradient of 'head.bias'",
    "accumulator_not_cleared": r"step 2: the gradient of 'head.bias'",
    "stale_shard": r"step 2: the (loss|gradient)",
    "stale_gather": r"step 2: the (loss of batches\[\d\] [^\n]* on rank 1\n|gradient)",
    "padding_in_norm": r"step 1: the gradient norm",
    "local_norm": r"step 1: the gradient norm",
    "clipped_on_one_rank": r"step 1: the clipped gradient of 'embed.weight'",
    "optimizer_holds_copies": r"step 1: the weight 'embed.weight'.*The gradients agreed",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_alike_on_every_rank(with_comms, fault):
    is_found_before_a_step = re.match("step 0|step 1: the (clipped )?gradient", FAULTS[fault])
    for optimizer in ["adam"] if is_found_before_a_step else OPTIMIZERS:
        with pytest.raises(ParityError, match=f"(?s)^{FAULTS[fault]}") as caught:
            train(fault, optimizer)
        assert "The bug is in the loss" not in str(caught.value)
        messages = [None] * with_comms.world_size
        dist.all_gather_object(messages, str(caught.value))
        assert messages[0] == messages[1]
