"""Context parallelism: each rank has some of the tokens, and keys and values go round a ring."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from pytest_distgpu import ParityError, assert_parity

pytestmark = pytest.mark.world_size(3, device="cpu")


class Attention(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.value, self.query = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.attention, self.out = Attention(), nn.Linear(4, 4)

    def forward(self, x):
        k, v, q = self.key(x), self.value(x), self.query(x)
        return self.out(x + self.attention(q, k, v))


def shift(tensor, by):
    rank, size = dist.get_rank(), dist.get_world_size()
    sent, received = tensor.contiguous(), torch.empty(tensor.shape)
    ops = [
        dist.P2POp(dist.isend, sent, (rank + by) % size),
        dist.P2POp(dist.irecv, received, (rank - by) % size),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    return received


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, fault):
        ctx.back = 1 if fault == "gradients_go_the_wrong_way" else -1
        return shift(tensor, 1)

    @staticmethod
    def backward(ctx, gradient):
        return shift(gradient, ctx.back), None


def ring_attention(q, k, v, fault):
    rank, size, length = dist.get_rank(), dist.get_world_size(), q.shape[1]
    positions = torch.arange(size * length).view(size, length)
    block, peak, total, weighted = torch.stack([k, v]), torch.tensor(-torch.inf), 0, 0
    for step in range(size):
        block = Rotate.apply(block, fault) if step else block
        source = rank if fault == "mask_ignores_the_ring" else (rank - step) % size
        future = positions[source] > positions[rank][:, None]
        scores = (q @ block[0].mT).masked_fill(future, -torch.inf)
        earlier, peak = peak, torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        weights, decay = (scores - peak).exp(), (earlier - peak).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        weighted = weighted * decay + weights @ block[1]
    return weighted / total


def train(fault=None, data_parallel=False):
    def parallelize(model):
        model.attention.forward = lambda q, k, v: ring_attention(q, k, v, fault)
        return DDP(model)

    def loss_fn(model, batch):
        return F.mse_loss(model(batch[0]), batch[1])

    def forward_backward(module, batch):
        own = [tensor.chunk(dist.get_world_size(), 1)[dist.get_rank()] for tensor in batch]
        loss = loss_fn(module, own)
        loss.backward()
        return loss  # of this rank's tokens

    torch.manual_seed(0)
    assert_parity(
        Net(),
        parallelize,
        [(torch.randn(3, 6, 4), torch.randn(3, 6, 4)) for _ in range(4)],
        loss_fn,
        optimizer=torch.optim.Adam,
        accumulate=2,
        max_norm=0.1,
        data_parallel=data_parallel,
        forward_backward=forward_backward,
    )


def test_ring_attention_passes(with_comms):
    train()


def test_gradients_that_go_the_wrong_way_round_are_located(with_comms):
    report = r"(?s)^step 1: the gradient of 'value.weight'.*'value.bias'\n +differ +'value.weight'"
    with pytest.raises(ParityError, match=report):
        train("gradients_go_the_wrong_way")


def test_a_causal_mask_that_ignores_the_ring_is_located(with_comms):
    with pytest.raises(ParityError, match=r"agrees: +'query'\n +first that differs: +'attention'"):
        train("mask_ignores_the_ring")


def test_it_is_told_of_data_parallel_though_every_weight_is_whole(with_comms):
    with pytest.raises(ParityError, match="data_parallel=False"):
        train(data_parallel=True)
