"""Proves hand-written tensor parallelism, and finds two bugs in it.

`pytest examples/test_tensor_parallel.py --runxfail` prints the reports.
"""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from pytest_distgpu import ParityError, assert_parity

pytestmark = pytest.mark.world_size(2)


class SumGradients(torch.autograd.Function):
    """Goes before a column layer: each rank finds only its share of the input's gradient."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient)
        return gradient


class SumOutputs(torch.autograd.Function):
    """Goes after a row layer: each rank finds only its share of the output."""

    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def shard(parameter, dim):
    parts = parameter.detach().chunk(dist.get_world_size(), dim)
    return nn.Parameter(parts[dist.get_rank()].clone())


class ColumnLinear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight, self.bias = shard(linear.weight, 0), shard(linear.bias, 0)

    def forward(self, x):
        return F.linear(SumGradients.apply(x), self.weight, self.bias)


class RowLinear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight, self.bias = shard(linear.weight, 1), linear.bias

    def forward(self, x):
        return SumOutputs.apply(F.linear(x, self.weight)) + self.bias


def check(device, column=ColumnLinear, row=RowLinear):
    def parallelize(model):
        model.up, model.down = column(model.up), row(model.down)
        return model

    torch.manual_seed(0)  # each rank starts with a seed of its own
    model = nn.Sequential()
    model.embed, model.up, model.gelu = nn.Linear(4, 8), nn.Linear(8, 16), nn.GELU()
    model.down, model.head = nn.Linear(16, 8), nn.Linear(8, 2)
    assert_parity(
        model.to(device),
        parallelize,
        torch.randn(3, 6, 4, device=device),
        lambda model, batch: model(batch).square().mean(),
        optimizer=torch.optim.AdamW,
        data_parallel=False,  # both ranks work on the same samples
    )


def test_column_and_row_layers_train_as_one_process_would(with_comms):
    check(with_comms.device)


@pytest.mark.xfail(raises=ParityError, strict=True, reason="the gradients differ from 'embed' on")
def test_a_column_layer_without_its_reduction_in_backward(with_comms):
    class Column(ColumnLinear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias)

    check(with_comms.device, column=Column)


@pytest.mark.xfail(raises=ParityError, strict=True, reason="the outputs differ from 'down' on")
def test_a_row_layer_that_adds_its_bias_on_every_rank(with_comms):
    class Row(RowLinear):
        def forward(self, x):
            return SumOutputs.apply(F.linear(x, self.weight, self.bias))

    check(with_comms.device, row=Row)
