import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_lite import DDP, FSDP
from pytest_distgpu import assert_parity, record_collectives


def mlp():
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, 2))


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.world_size(1, 3)
@pytest.mark.parametrize("bucket_cap_mb", [1e-4, 25])
def test_parity(with_comms, bucket_cap_mb):
    assert_parity(
        mlp().to(with_comms.device),
        lambda model: DDP(model, bucket_cap_mb=bucket_cap_mb),
        torch.randn(4, 6, 6, device=with_comms.device),
        lambda model, x: model(x).square().mean(),
        optimizer=torch.optim.AdamW,
        accumulate=2,
    )


@pytest.mark.parametrize("wrap", [DDP, FSDP])
def test_all_start_from_the_first_rank(with_comms, wrap):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    model.to(memory_format=torch.channels_last)(torch.randn(4, 2, 3, 3))
    model.register_buffer("mask", torch.rand(30) > 0.5)
    first, second = from_all(copy.deepcopy(model.state_dict()))
    assert not torch.equal(first["0.weight"], second["0.weight"])
    with FSDP.summon_full_params(wrap(model)):
        torch.testing.assert_close(model.state_dict(), first, rtol=0, atol=0)


@pytest.mark.parametrize("find_unused", [False, True])
def test_buckets_leave_during_backward(with_comms, find_unused):
    model = mlp()
    if find_unused:
        model[4].spare = nn.Parameter(torch.ones(3))  # in the first bucket
    model = DDP(model, bucket_cap_mb=2e-4, find_unused_parameters=find_unused)
    sent_before_first_layer = []
    with record_collectives() as calls:
        hidden = model.module[0](torch.randn(2, 6))
        hidden.register_hook(lambda _: sent_before_first_layer.append(len(calls)))
        model.module[1:](hidden).sum().backward()
    assert (sent_before_first_layer, len(calls)) == ([1], 2)


@pytest.mark.parametrize("broadcast_buffers", [True, False])
def test_buffers_follow_the_first_rank(with_comms, broadcast_buffers):
    model = DDP(nn.BatchNorm1d(3), broadcast_buffers=broadcast_buffers)
    (model(torch.randn(4, 3)) * model(torch.randn(4, 3))).sum().backward()
    assert torch.equal(*from_all(model.module.running_mean)) == broadcast_buffers


def test_forward_never_communicates(with_comms):
    model = DDP(nn.BatchNorm1d(3))
    with record_collectives() as calls:
        model(torch.randn(4, 3))
    assert calls == []


def test_an_unused_parameter_is_named_on_every_rank(with_comms):
    model = mlp()
    wrapped = DDP(model)
    if with_comms.rank == 1:
        model.forward = model[:3].forward
    with pytest.raises(RuntimeError, match=r"'4.weight', '4.bias' got no.*find_unused_parameters"):
        wrapped(torch.randn(2, 6)).sum().backward()


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.SparseAdam])
def test_sparse_embeddings(twins, optimizer):
    pair = twins(lambda: nn.Embedding(30, 3, sparse=True), DDP)
    pair.optimizers = [optimizer(model.parameters(), lr=0.1) for model in pair.models]
    pair.train(lambda model, x: model((x.abs() * 4).long()).square().mean().backward())


def test_a_term_of_the_loss_outside_forward(twins):
    def action(model, x):
        (model(x).mean() + sum(p.norm() for p in model.parameters())).backward()

    twins(mlp, DDP).train(action)


def test_a_dropped_wrapper_stops_reducing(with_comms):
    model = DDP(mlp()).module
    gc.collect()
    with record_collectives() as calls:
        model(torch.randn(2, 6)).sum().backward()
    assert calls == []


@pytest.mark.world_size(3)
@pytest.mark.parametrize("wrap", [DDP, FSDP])
def test_a_group_without_the_first_rank(with_comms, wrap):
    group = dist.new_group([1, 2])
    model = nn.Linear(3, 1, bias=False)
    if with_comms.rank == 0:
        with pytest.raises(ValueError, match="rank 0 is not a member"):
            wrap(model, group)
        return
    nn.init.constant_(model.weight, with_comms.rank)
    wrapped = wrap(model, group)
    wrapped(torch.full((3,), float(with_comms.rank))).backward()
    with FSDP.summon_full_params(wrapped, with_grads=True):
        assert (model.weight.tolist(), model.weight.grad.tolist()) == ([[1] * 3], [[1.5] * 3])


def test_bad_input(with_comms):
    for module, options, message in [
        (nn.ReLU(), {}, "no parameters"),
        (mlp(), {"bucket_cap_mb": 0}, "must be positive"),
        (nn.Linear(2, 2, device="meta"), {}, "'weight' is on the meta device"),
        (nn.Sequential(FSDP(mlp())), {}, "has FSDP units"),
        (DDP(mlp()), {}, "already wrapped by DDP"),
        (nn.Linear(2, 2 + with_comms.rank), {}, r"rank 0 has 'weight' of shape \(2, 2\).*\(3, 2\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            DDP(module, **options)
    model = DDP(mlp())
    model.module[4] = nn.Linear(7, 3)
    with pytest.raises(RuntimeError, match=r"'4\.weight' was added or replaced"):
        model(torch.randn(2, 6))
