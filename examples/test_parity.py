"""Checks wrappers against training in one process: `pytest examples/test_parity.py`."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fsdp_lite import FSDP
from pytest_distgpu import ParityError, assert_parity


def model_and_batches(device):
    torch.manual_seed(0)  # each rank starts with a seed of its own
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)).to(device)
    shapes = [(12, 8), (12, 2)]
    return model, [[torch.randn(shape, device=device) for shape in shapes] for _ in range(4)]


def loss_fn(model, batch):
    inputs, targets = batch
    return F.mse_loss(model(inputs), targets)


@pytest.mark.world_size(2, 3)
@pytest.mark.parametrize("wrapper", [DistributedDataParallel, FSDP])
def test_a_wrapper_trains_as_one_process_would(with_comms, wrapper):
    model, batches = model_and_batches(with_comms.device)
    assert_parity(model, wrapper, batches, loss_fn, optimizer=torch.optim.AdamW, accumulate=2)


@pytest.mark.world_size(2)
def test_a_hook_that_forgets_to_average_is_caught(with_comms):
    def add_up(state, bucket):
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    def parallelize(model):
        wrapped = DistributedDataParallel(model)
        wrapped.register_comm_hook(None, add_up)
        return wrapped

    # Adam divides the scale out of its update, so the weights alone would not show this.
    model, batches = model_and_batches(with_comms.device)
    with pytest.raises(ParityError, match="2 times what it should be"):
        assert_parity(model, parallelize, batches, loss_fn, optimizer=torch.optim.Adam)
