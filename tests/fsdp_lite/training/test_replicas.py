"""What several ranks hold a copy of stays equal, or they are told."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_lite import DDP, FSDP, ShardingStrategy, local_shard
from fsdp_lite._checksum import checksum
from pytest_distgpu import record_collectives

STRATEGIES = [ShardingStrategy[name] for name in ("FULL_SHARD", "HYBRID_SHARD", "NO_SHARD")]


def mlp():
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 2))


def test_a_checksum_tells_small_changes():
    for dtype in (torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.int8):
        x = torch.arange(1, 17).view(4, 4).to(dtype)
        one_changed = x.clone()
        one_changed[2, 1] += 1
        variants = [x, -x, x.t(), x.flip(0), one_changed, x[:0]]
        assert len({checksum(variant).item() for variant in variants}) == len(variants)
        assert checksum(x.t().contiguous().t()) == checksum(x)


@pytest.mark.world_size(4)
def test_every_rank_takes_what_the_first_writer_wrote(with_comms, twins, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    rank = with_comms.rank
    for strategy in STRATEGIES:
        print(strategy)
        pair = twins(mlp, functools.partial(FSDP, sharding_strategy=strategy))
        for model, seed in zip(pair.models, [0, rank], strict=True):
            torch.manual_seed(seed)
            model.apply(lambda m: isinstance(m, nn.Linear) and nn.init.orthogonal_(m.weight))
        pair.assert_same_state()
        pair.both()
        for model in pair.models:
            is_plain = model is pair.plain
            with FSDP.summon_full_params(model, with_grads=True):
                if is_plain or rank == 0:
                    model[0].weight.data.fill_(0.1)
                if is_plain or rank == 3:
                    model[1].weight.data[1] = 0.2
                    model[0].weight.grad[2] = 0
                    model[0].bias.grad = None
                if is_plain or rank >= 2:
                    model[1].bias.data.fill_(2 if is_plain else rank)
        pair.step()


def test_an_error_inside_summon_keeps_the_writes(twins):
    pair = twins(mlp, FSDP)
    for model in pair.models:
        with pytest.raises(KeyError), FSDP.summon_full_params(model):
            model[0].weight.data[1] = 3
            raise KeyError
    pair.assert_same_state()


@pytest.mark.world_size(4, device="cpu")
def test_replicas_that_have_parted_fail_the_next_backward(with_comms, twins, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for strategy in STRATEGIES[1:]:
        pair = twins(mlp, functools.partial(FSDP, sharding_strategy=strategy))
        pair.both()
        if with_comms.rank == 3:
            local_shard(pair.wrapped[1].bias)[-1] += 1e-9
        with pytest.raises(RuntimeError, match=r"have come to differ.*summon_full_params"):
            pair.both()


def test_an_elementwise_write_by_one_rank_is_refused_at_the_next_gather(with_comms):
    model = FSDP(mlp())
    if with_comms.rank == 0:
        nn.init.zeros_(model[0].weight)
    with pytest.raises(RuntimeError, match=r"write\(s\), while rank.*summon_full_params"):
        model(torch.ones(6))


def step(model, optimizer, scale, *, averages):
    x = torch.full((6,), 1.0 + dist.get_rank(), device=scale.device)
    (model(x) * scale).square().mean().backward()
    if averages:
        dist.all_reduce(scale.grad)
    with record_collectives() as calls:
        optimizer.step()
    optimizer.zero_grad()
    return calls


def test_a_step_that_would_part_a_parameter_outside_the_wrappers(with_comms):
    for wrap in (FSDP, DDP):
        model = wrap(mlp().to(with_comms.device))
        scale = nn.Parameter(torch.ones((), device=with_comms.device))
        optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.01)
        with pytest.raises(RuntimeError, match=r"parameter 4 of group 0.*outside every wrapper"):
            step(model, optimizer, scale, averages=False)
        assert scale == 1
        optimizer.zero_grad()
        step(model, optimizer, scale, averages=True)
        assert scale != 1
        if scale.is_cpu:  # on a GPU, later steps assert on the device
            with pytest.raises(RuntimeError, match="outside every wrapper"):
                step(model, optimizer, scale, averages=False)


def test_a_ranks_own_parameters_may_share_the_optimizer(with_comms):
    model = FSDP(mlp())
    scale = nn.Parameter(torch.tensor(1.0 + with_comms.rank))
    stage = [nn.Parameter(torch.ones(3))] if with_comms.rank else []
    optimizer = torch.optim.SGD([*model.parameters(), scale, *stage], lr=0.01)
    assert step(model, optimizer, scale, averages=False) == []
    assert scale != 1 + with_comms.rank
