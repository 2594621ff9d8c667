"""Ranks that compute on their shards with different scalars are told."""

import functools

import pytest
import torch
from torch import nn

from fsdp_lite import FSDP, full_state_dict, local_shard, save_checkpoint
from pytest_distgpu import record_collectives

refused = functools.partial(pytest.raises, RuntimeError, match=r"different numbers.*local_shard")


class Subclass(torch.optim.AdamW):
    pass


def trained(device):
    model = FSDP(nn.Linear(4, 4), device_id=device)
    backward(model)
    return model


def backward(model):
    model(torch.ones(4, device=model.weight.device)).sum().backward()


def test_a_write_with_a_ranks_own_number(with_comms, tmp_path):
    own, device = 1.0 + with_comms.rank, with_comms.device
    for write in (
        lambda p: p.mul_(own),
        lambda p: p.add_(p.grad, alpha=own),
        lambda p: p.sub_((p.grad * own).abs()),
        lambda p: p.mul_(torch.full((), own, device=device)),
        lambda p: setattr(p, "data", p * own),
        lambda p: torch._foreach_mul_([p], [own]),
        lambda p: torch._foreach_add_([p], torch._foreach_mul([p], own)),
    ):
        model = trained(device)
        with torch.no_grad():
            write(model.weight)
        with refused():
            full_state_dict(model)
    model.clip_grad_norm_(own)
    with refused():
        save_checkpoint(tmp_path, model)


@pytest.mark.world_size(2, device="cpu")  # on a GPU these are device-side assertions
def test_the_first_use_of_the_result_is_refused(with_comms):
    own = 1.0 + with_comms.rank
    model = trained("cpu")
    for read in (torch.sum, lambda value: value.tolist()):
        with refused():
            read(model.weight.detach() * own)
    model.weight.data.mul_(own)
    with refused(), torch.no_grad():
        model(torch.ones(4))
    for kind in (torch.optim.AdamW, Subclass):
        model = trained("cpu")
        kind(model.parameters(), lr=own).step()
        with refused():
            backward(model)
    model.weight.grad = model.weight.grad / own
    torch.optim.SGD(model.parameters()).step()
    with refused():
        backward(model)


def test_a_schedule_and_a_ranks_own_work_cost_no_exchange(with_comms):
    own, counts = 1.0 + with_comms.rank, []
    model = trained(with_comms.device)
    expert = nn.Parameter(torch.full((2,), own, device=with_comms.device))
    groups = [{"params": model.parameters()}, {"params": [expert], "lr": own}]
    for optimizer in (torch.optim.AdamW(groups), Subclass(model.parameters())):
        for step in range(2):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            expert.grad = torch.ones_like(expert)
            local_shard(model.weight.grad * own)
            local_shard(model.weight).mul_(own)
            with record_collectives() as calls:
                optimizer.step()
                backward(model)
            counts.append(len(calls))
    assert counts == [3] * 4  # the gather, the reduction and the vote
    full_state_dict(model)
