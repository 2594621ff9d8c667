"""torch's pipeline schedules pass by NCCL's rules, and a hang beside them does not."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

from pytest_distgpu import RankFailure, run

# By name, the stages of each rank.
SCHEDULES = {
    "ScheduleGPipe": 1,
    "Schedule1F1B": 1,
    "ScheduleLoopedBFS": 2,
    "ScheduleInterleaved1F1B": 2,
    "ScheduleInterleavedZeroBubble": 2,
    "ScheduleZBVZeroBubble": 2,
    "ScheduleDualPipeV": 2,
}


def train(name, device, group=None, shapes_given=False):
    rank, size = dist.get_rank(), dist.get_world_size()
    count = size * SCHEDULES[name]
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(count))).to(device)
    inputs, targets = torch.randn(2, 2 * size, 2, device=device)
    reference = copy.deepcopy(layers)
    nn.functional.mse_loss(reference(inputs), targets).backward()
    own = [rank, count - 1 - rank] if "V" in name else range(rank, count, size)
    stages = []
    for index in own:
        given = torch.ones(1, 2, device=device, requires_grad=index > 0)
        shapes = {"input_args": given, "output_args": layers[index](given)} if shapes_given else {}
        stages.append(
            pipelining.PipelineStage(layers[index], index, count, device, group=group, **shapes)
        )
    schedule = getattr(pipelining, name)(
        stages if len(stages) > 1 else stages[0], 2 * size, loss_fn=nn.functional.mse_loss
    )
    schedule.step(*[inputs] * (0 in own), target=targets if count - 1 in own else None)
    torch.testing.assert_close(layers[rank].weight.grad, reference[rank].weight.grad)


@pytest.mark.world_size([2, 4])
def test_every_schedule_passes_on_a_group_that_has_not_connected(with_comms):
    for name in filter(lambda name: hasattr(pipelining, name), SCHEDULES):
        for shapes_given in (False, True):
            train(name, with_comms.device, dist.new_group(), shapes_given)


def test_a_hang_on_the_same_group_fails():
    def body(comms):
        train("Schedule1F1B", comms.device)
        work = dist.isend(torch.ones(1 << 21, device=comms.device), 1 - comms.rank)
        dist.recv(torch.ones(1 << 21, device=comms.device), 1 - comms.rank)
        work.wait()

    with pytest.raises(RankFailure, match=r"^on NCCL this hangs: ranks 0-1 both send first"):
        run(body, world_size=2)
