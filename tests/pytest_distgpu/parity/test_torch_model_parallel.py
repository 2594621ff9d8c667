"""torch's own tensor and pipeline parallelism pass, and fail once they are misconfigured."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pytest_distgpu import ParityError, assert_parity

pytestmark = pytest.mark.world_size(2, device="cpu")


class Net(nn.Module):
    """A pipeline stage sets the parts that it lacks to None."""

    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(10, 6), nn.Linear(6, 8), nn.Linear(8, 6)
        self.norm, self.head = nn.LayerNorm(6), nn.Linear(6, 10, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        if self.embed:
            x = self.up(self.embed(x)).tanh()
        return self.head(self.norm(self.down(x))) if self.head else x


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def check(parallelize, **options):
    torch.manual_seed(0)
    assert_parity(
        Net(),
        parallelize,
        [(torch.randint(10, (8, 3)), torch.randint(10, (8, 3))) for _ in range(4)],
        lambda model, batch: cross_entropy(model(batch[0]), batch[1]),
        optimizer=torch.optim.AdamW,
        **options,
    )


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def test_parallelize_module_passes_and_is_called_once(with_comms):
    mesh, calls = init_device_mesh("cpu", (2,)), []

    def parallelize(model):
        calls.append(model)
        return tensor_parallel(model, mesh)

    check(parallelize, data_parallel=False, accumulate=2, max_norm=0.1)
    assert len(calls) == 1
    with pytest.raises(ParityError, match="data_parallel=False") as caught:
        check(parallelize)
    assert "rtol" not in str(caught.value)


@pytest.mark.world_size(4, device="cpu")
def test_parallelize_module_under_fully_shard_passes(with_comms):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    check(
        lambda model: fully_shard(tensor_parallel(model, mesh["tp"]), mesh=mesh["dp"]),
        data_parallel=mesh.get_group("dp"),
        accumulate=2,
        max_norm=0.1,
    )


def pipeline(schedule_class, sum_tied=True):
    rank, schedule = dist.get_rank(), None

    def parallelize(model):
        nonlocal schedule
        for name in ["embed", "up"] if rank else ["down", "norm", "head"]:
            setattr(model, name, None)
        stage = PipelineStage(model, rank, 2, torch.device("cpu"))
        schedule = schedule_class(stage, 4, loss_fn=cross_entropy)
        return model

    def forward_backward(module, batch):
        losses = []
        if rank == 0:
            schedule.step(batch[0])
        else:
            schedule.step(target=batch[1], losses=losses)
        if sum_tied:
            dist.all_reduce((module.embed or module.head).weight.grad)
        return torch.stack(losses).mean() if losses else None

    check(parallelize, data_parallel=False, forward_backward=forward_backward)


@pytest.mark.parametrize("schedule", [ScheduleGPipe, Schedule1F1B])
def test_pipelining_with_tied_embeddings_passes(with_comms, schedule):
    pipeline(schedule)


def test_pipelining_does_not_sum_a_tied_weight_by_itself(with_comms):
    with pytest.raises(ParityError, match=r"(?s)^step 1: the gradient of 'embed.weight'.*agree "):
        pipeline(ScheduleGPipe, sum_tied=False)
