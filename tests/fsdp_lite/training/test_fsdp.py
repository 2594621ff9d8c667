"""Strategies, wrapping, and the methods of the wrapper."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy

from fsdp_lite import (
    FSDP,
    ModuleWrapPolicy,
    ShardingStrategy,
    SizeWrapPolicy,
    full_state_dict,
    local_shard,
)
from pytest_distgpu import assert_parity, record_collectives

by_layer = functools.partial(FSDP, auto_wrap_policy=ModuleWrapPolicy({nn.Linear}))


def mlp():
    inner = nn.Sequential(nn.Linear(7, 7), nn.LayerNorm(7))
    return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), inner, nn.Linear(7, 1))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + self[1](self[0](x))


def unit_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, FSDP)]


def held(model):
    return sum(len(local_shard(parameter)) for parameter in model.parameters())


def check_parity(comms, wrap, *, clips=True):
    def two_groups(parameters):
        groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "lr": 0.03}]
        return torch.optim.AdamW(groups, lr=0.01)

    batches = torch.randn(4, 12, 6, device=comms.device)
    model = mlp().to(comms.device)
    options = {"optimizer": two_groups, "accumulate": 2, "max_norm": 0.1 if clips else None}
    assert_parity(model, wrap, batches, lambda model, x: model(x).square().mean(), **options)


def check_each_strategy(comms):
    for strategy in ShardingStrategy:
        print(strategy)
        # On one node, the other two lay gradients out as FULL_SHARD does.
        clips = strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD)
        check_parity(comms, functools.partial(by_layer, sharding_strategy=strategy), clips=clips)


@pytest.mark.cpu_suffices  # it has a twin on GPUs
@pytest.mark.world_size(1, 3)
def test_parity(with_comms):
    check_each_strategy(with_comms)


@pytest.mark.cpu_suffices  # only gloo has them
@pytest.mark.world_size(2, 3)
def test_parity_with_the_collectives_of_large_units(with_comms, monkeypatch):
    monkeypatch.setattr("fsdp_lite._collectives._LARGE", 0)
    check_parity(with_comms, by_layer, clips=False)


@pytest.mark.world_size(2)
@pytest.mark.gpu
def test_parity_on_gpus(with_comms):
    check_each_strategy(with_comms)


@pytest.mark.world_size(4)
@pytest.mark.parametrize(
    "groups", ["by_node", pytest.param("given", marks=pytest.mark.cpu_suffices)]
)
def test_hybrid_shard(with_comms, monkeypatch, groups):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    layouts = [[0, 2], [1, 3]], [[0, 1], [2, 3]]
    given = groups == "given" and tuple(dist.new_subgroups_by_enumeration(x)[0] for x in layouts)
    options = {"process_group": given or None, "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
    check_parity(with_comms, functools.partial(by_layer, **options), clips=groups == "given")
    assert held(FSDP(nn.Linear(7, 4).to(with_comms.device), **options)) == 16


@pytest.mark.world_size(2, 3)
def test_parameters_gradients_and_optimizer_state_are_split(with_comms):
    plain = nn.Sequential(nn.Linear(31, 17), nn.Linear(17, 5))
    before = dict(plain.named_parameters())
    optimizer = torch.optim.Adam(plain.parameters())  # made before wrapping
    model = by_layer(plain)
    assert [(n, id(p)) for n, p in model.named_parameters()] == [
        (n, id(p)) for n, p in before.items()
    ]
    model(torch.randn(2, 31)).sum().backward()
    optimizer.step()
    parameters = list(model.parameters())
    moments = [optimizer.state[p]["exp_avg"] for p in parameters]
    for tensors in (parameters, [p.grad for p in parameters], moments):
        found = [local_shard(tensor).untyped_storage() for tensor in tensors]
        storages = {storage.data_ptr(): storage.nbytes() for storage in found}
        assert sum(storages.values()) <= 4 * (634 / with_comms.world_size + 4)
    total = torch.tensor(held(model))
    dist.all_reduce(total)
    assert total == 634


@pytest.mark.world_size(4)
def test_more_ranks_than_elements(twins):
    twins(lambda: nn.Sequential(nn.PReLU(), nn.Linear(6, 1)), by_layer).train()


def test_policies(with_comms):
    torchs = functools.partial(size_based_auto_wrap_policy, min_num_params=50)
    for policy, names in [
        (None, [""]),
        (ModuleWrapPolicy({nn.Linear}), ["", "0", "2.0", "3"]),
        (ModuleWrapPolicy([nn.Sequential, nn.LayerNorm]), ["", "2", "2.1"]),
        (SizeWrapPolicy(50), ["", "2.0"]),
        (SizeWrapPolicy(57), ["", "2"]),
        (torchs, ["", "2.0"]),
    ]:
        assert unit_names(FSDP(mlp(), auto_wrap_policy=policy)) == names


def test_nested_by_hand_with_other_strategies_and_ties(twins):
    def build():
        model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(5)))
        model[4].weight = model[1].weight = model[0].weight
        return model

    def wrap(model):
        for index, strategy in enumerate(ShardingStrategy):
            model[index] = FSDP(model[index], sharding_strategy=strategy)
        return FSDP(model)

    pair = twins(build, wrap)
    pair.train()
    assert pair.wrapped[0].weight is pair.wrapped[4].weight


def test_tied_parameters_go_to_the_nearest_common_unit(with_comms):
    pair = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    pair[1].weight = pair[0].weight
    model = FSDP(nn.Sequential(pair), auto_wrap_policy=ModuleWrapPolicy({nn.Linear, nn.Sequential}))
    with record_collectives() as once:
        model.state_dict()
    with record_collectives() as calls:
        model(torch.randn(8))
    # The weight and the digest, in one call here and in two there.
    assert [call.nbytes for call in calls] == [sum(call.nbytes for call in once)]


def test_outermost_wrappers_side_by_side(twins):
    def build():
        return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), mlp())

    twins(build, lambda m: nn.Sequential(FSDP(m[0]), m[1], by_layer(m[2]))).train()


def test_the_wrapper_stands_in_for_its_module(with_comms):
    model = FSDP(mlp(), auto_wrap_policy=ModuleWrapPolicy({nn.Linear, nn.Sequential}))
    assert (len(model), len(list(model[2])), model[0].in_features) == (4, 2, 6)
    assert model.get_parameter("2.0.bias") is model[2][0].module.bias
    model[0].note = "kept"
    assert model[0].module.note == "kept"
    assert not any(module.training for module in model.eval().modules())
    with pytest.raises(AttributeError, match="'Linear' object has no attribute 'absent'"):
        model[0].absent  # noqa: B018


@pytest.mark.parametrize("when", ["before", "after"])
def test_torchs_checkpoint_wrapper_before_or_after_wrapping(twins, when):
    def wrap(model):
        model = by_layer(model) if when == "after" else model
        apply_activation_checkpointing(model, check_fn=lambda m: isinstance(m, nn.Linear))
        return model if when == "after" else by_layer(model)

    twins(mlp, wrap).train()


def test_compiling_a_block_or_the_wrapper(twins):
    graphs = []

    def wrap(model):
        model[2].compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
        model = FSDP(model, auto_wrap_policy=ModuleWrapPolicy({nn.Sequential}))
        model.compile(backend="eager")
        return model

    def build():
        model = mlp()
        model[2] = Residual(*model[2])
        return model

    twins(build, wrap).train()
    assert len(graphs) == 1


def test_apply_sees_whole_parameters(twins):
    pair = twins(mlp, by_layer)
    for model in pair.models:
        torch.manual_seed(2)
        model.apply(lambda m: isinstance(m, nn.Linear) and nn.init.orthogonal_(m.weight))
    pair.assert_same_state()


@pytest.mark.world_size(3)
def test_clip_grad_norm(twins):
    pair = twins(mlp, by_layer)
    for max_norm, norm_type in [(0.1, 2), (0.1, 1), (0.01, math.inf), (1e3, 3), (math.inf, 2)]:
        pair.both()
        expected = nn.utils.clip_grad_norm_(pair.plain.parameters(), max_norm, norm_type)
        torch.testing.assert_close(pair.wrapped.clip_grad_norm_(max_norm, norm_type), expected)
        pair.step()
    assert pair.wrapped.clip_grad_norm_(1) == 0


def test_summon_keeps_what_is_written(twins):
    pair = twins(mlp, by_layer)
    pair.both()
    for model in pair.models:
        with FSDP.summon_full_params(model, with_grads=True), FSDP.summon_full_params(model[0]):
            model[0].weight.data[:, 1] = 3
            model[0].weight.grad[2] = 0
            model[3].bias.grad = None
    assert len(local_shard(pair.wrapped[0].weight)) < 42
    pair.step()


def test_one_rank_can_run_the_summoned_model(with_comms, twins):
    pair = twins(mlp, by_layer)
    x, _ = pair.batches()
    with FSDP.summon_full_params(pair.wrapped), torch.no_grad():
        if with_comms.rank == 1:
            torch.testing.assert_close(pair.wrapped(x), pair.plain(x))
            torch.testing.assert_close(pair.wrapped.module(x), pair.plain(x))


def test_updates_by_hand(twins):
    pair = twins(mlp, by_layer)
    for _ in range(2):
        pair.both()
        for model in pair.models:
            nn.utils.clip_grad_value_(model.parameters(), 0.05)
            for parameter in model.parameters():
                parameter.data = parameter.data - 0.1 * parameter.grad.data
            model.zero_grad()
    pair.assert_same_state()


def test_a_grad_scaler_skips_the_step_on_every_rank(with_comms):
    model = FSDP(nn.Linear(8, 1, bias=False).to(with_comms.device))
    before = full_state_dict(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scaler = torch.amp.GradScaler(with_comms.device.type, init_scale=4)
    x = torch.tensor([math.inf] + [1.0] * 7, device=with_comms.device)  # in rank 0's shard
    scaler.scale(model(x).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    torch.testing.assert_close(full_state_dict(model), before)


def test_autocast(with_comms):
    torch.manual_seed(0)
    plain, x = mlp(), torch.randn(4, 6)
    model = by_layer(copy.deepcopy(plain))
    for module in (plain, model):
        with torch.autocast("cpu"):
            loss = module(x).float().square().mean()
        loss.backward()
    with FSDP.summon_full_params(model, with_grads=True):
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
