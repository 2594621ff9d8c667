import functools
import json
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from fsdp_lite import DDP, FSDP, ModuleWrapPolicy, ShardingStrategy
from pytest_distgpu import record_collectives, run, run_script

pytestmark = pytest.mark.cpu_suffices

SCRIPT = Path(__file__).with_name("accumulation_script.py")


def load_train():
    return runpy.run_path(str(SCRIPT))["train"]


def as_script(kind, wrapper, device):
    outputs = run_script(SCRIPT, kind, wrapper, device, world_size=2, device=device)
    return [json.loads(output.stdout) for output in outputs]


def as_function(kind, wrapper, device):
    return run(lambda comms: load_train()(kind, wrapper, comms.device), world_size=2, device=device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(2))])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("kind", "launch"), [("plain", as_function), ("unused", as_function), ("branching", as_script)]
)
def test_accumulation_matches_one_process(kind, wrapper, launch, device):
    with torch.random.fork_rng(devices=[]):
        expected = pytest.approx(load_train()(kind), abs=1e-5)
    assert launch(kind, wrapper, device) == [expected, expected]


def mlp():
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3))


def fsdp(strategy):
    policy = ModuleWrapPolicy({nn.Linear})
    return functools.partial(FSDP, auto_wrap_policy=policy, sharding_strategy=strategy)


FULL_SHARD = fsdp(ShardingStrategy.FULL_SHARD)
KEEPING = {"ddp": DDP} | {
    name: fsdp(ShardingStrategy[name]) for name in ("SHARD_GRAD_OP", "NO_SHARD")
}
each_wrapper = pytest.mark.parametrize(
    "wrap", [FULL_SHARD, *KEEPING.values()], ids=["FULL_SHARD", *KEEPING]
)


@pytest.mark.parametrize("name", KEEPING)
def test_backward_sends_nothing(with_comms, name):
    model = KEEPING[name](mlp().to(with_comms.device))
    x = torch.randn(2, 6, device=with_comms.device)
    with model.no_sync():
        loss = model(x).sum()
        with record_collectives() as calls:
            loss.backward()
    assert calls == []
    loss = model(x).sum()
    with record_collectives() as calls:
        loss.backward()
    assert sum(call.nbytes for call in calls) >= 4 * 53 // 2


def test_full_shard_only_gathers(with_comms):
    model = FULL_SHARD(mlp().to(with_comms.device))
    x = torch.randn(2, 6, device=with_comms.device)
    with record_collectives() as gathers, torch.no_grad():
        model(x)
    with record_collectives() as calls, model.no_sync():
        model(x).sum().backward()
    assert [call.op for call in calls] == [call.op for call in 2 * gathers]
    digest = 8  # the bytes that ride in the first gather of a forward, and in none of backward
    assert sum(call.nbytes for call in calls) == 2 * sum(call.nbytes for call in gathers) - digest


@each_wrapper
def test_any_mix_of_synced_and_unsynced_backwards(twins, wrap):
    pair = twins(mlp, wrap)
    for pattern in ([False, False, True], [True, True], [True, False, True, False, True]):
        for sync in pattern:
            pair.both(sync=sync)
        pair.step()


@each_wrapper
def test_zero_grad_discards_what_was_accumulated(twins, wrap):
    pair = twins(mlp, wrap)
    for set_to_none in (True, False):
        pair.both()
        pair.both(sync=False)
        for optimizer in pair.optimizers:
            optimizer.zero_grad(set_to_none)
        pair.both(sync=False)
        pair.both()
        pair.step()


@each_wrapper
def test_it_nests_and_ends_on_an_error(twins, wrap):
    pair = twins(mlp, wrap)
    with pytest.raises(KeyError), pair.wrapped.no_sync():
        pair.both(sync=False)
        with record_collectives() as calls:
            pair.both()
        raise KeyError
    assert not any(call.op == "all_reduce" for call in calls)
    pair.both()
    pair.step()


@each_wrapper
def test_zeroing_what_one_rank_accumulated_leaves_zeros_on_all(twins, wrap):
    def first_layer_if_marked(model, x):
        return model[2](model[0](x) if (x[:, 0] > 0).any() else x[:, :5])

    def build():
        model = mlp()
        return type("Branching", (nn.Sequential,), {"forward": first_layer_if_marked})(*model)

    if wrap is DDP:
        wrap = functools.partial(DDP, find_unused_parameters=True)
    else:
        wrap = functools.partial(wrap, auto_wrap_policy=None)
    pair = twins(build, wrap)
    pair.both(sync=False)
    for optimizer in pair.optimizers:
        optimizer.zero_grad(set_to_none=False)
    pair.both(marked=False)
    assert not pair.plain[0].weight.grad.any()
    pair.step()


def test_ddp_refuses_a_step_on_gradients_that_are_not_reduced(twins):
    pair = twins(mlp, DDP)
    pair.both(sync=False)
    with pytest.raises(RuntimeError, match="not yet reduced"):
        pair.optimizers[1].step()
    torch.optim.SGD(mlp().parameters()).step()  # of another model
    pair.both()
    pair.step()
    for set_to_none in (False, True):
        pair.both(sync=False)
        for optimizer in pair.optimizers:
            optimizer.zero_grad(set_to_none)
        pair.step()


def test_fsdp_refuses_gradients_that_are_not_reduced(twins):
    pair = twins(mlp, FULL_SHARD)
    pair.both(sync=False)
    for use in (
        pair.optimizers[1].step,
        lambda: pair.wrapped.clip_grad_norm_(1),
        FSDP.summon_full_params(pair.wrapped, with_grads=True).__enter__,
    ):
        with pytest.raises(RuntimeError, match="not yet reduced"):
            use()
    pair.both()
    pair.step()
