import functools
import io

import pytest
import torch
from torch import nn

from fsdp_lite import DDP, FSDP, ModuleWrapPolicy, full_state_dict, load_full_state_dict
from fsdp_lite._training.shards import local_shards, plain_buffers

by_layer = functools.partial(FSDP, auto_wrap_policy=ModuleWrapPolicy({nn.Linear}))
WRAPPERS = {
    "plain": lambda model: model,
    "fsdp": by_layer,
    "ddp": DDP,
    "inner": lambda m: nn.Sequential(FSDP(m[0]), DDP(m[1]), FSDP(m[2]), m[3]),
}
each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=list(WRAPPERS))


class Counter(nn.Module):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), Counter())
    model[:3](torch.randn(4, 5))
    model[2].weight = model[0].weight
    model[3].count = seed
    model[3].register_buffer("scratch", torch.ones(2), persistent=False)
    return model


def assert_same(found, expected):
    assert list(found) == list(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.world_size(3)
@each_wrapper
def test_round_trip(with_comms, wrap):
    model = wrap(build(0))
    snapshot = full_state_dict(model)
    load_full_state_dict(model, build(1).state_dict())
    assert_same(snapshot, build(0).state_dict())
    file = io.BytesIO()
    torch.save(full_state_dict(model), file)
    assert_same(torch.load(io.BytesIO(file.getvalue())), build(1).state_dict())


@each_wrapper
def test_a_state_that_does_not_fit_changes_nothing(with_comms, wrap):
    model = wrap(build(0))
    state = build(1).state_dict()
    state["extra"], state["2.bias"] = state.pop("0.bias"), torch.ones(4)
    message = r"'0.bias' is missing; '2.bias' has shape \(4,\), not \(5,\); 'extra' is not in"
    with pytest.raises(ValueError, match=message):
        load_full_state_dict(model, state)
    assert_same(full_state_dict(model), build(0).state_dict())


def test_the_modules_own_methods(with_comms):
    model = by_layer(build(0))
    state = build(1).state_dict()
    model.load_state_dict(state)
    assert_same(model.state_dict(), state)
    state["2.extra"] = state.pop("2.bias")
    assert model.load_state_dict(state, strict=False) == (["2.bias"], ["2.extra"])
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.bias: the state has \(2,\)"):
        model.load_state_dict({"0.bias": torch.ones(2)}, strict=False)
    with FSDP.summon_full_params(model):
        load_full_state_dict(model, build(2).state_dict())
    assert_same(full_state_dict(model), build(2).state_dict())


@pytest.mark.world_size(3)
@each_wrapper
def test_local_shards(with_comms, wrap):
    plain, model = build(0), wrap(build(0))
    shards = local_shards(model)
    expected = dict(plain.named_parameters(remove_duplicate=False))
    assert list(shards) == list(expected)
    for name, shard in shards.items():
        part = expected[name].flatten()[shard.start :][: shard.parameter.numel()]
        assert torch.equal(shard.parameter.flatten(), part)
        assert shard.shape == expected[name].shape
        count = torch.tensor(shard.parameter.numel())
        torch.distributed.all_reduce(count)
        assert count == shard.shape.numel() * (1 if shard.sharded else 3)
    assert list(plain_buffers(model)) == [
        "1.running_mean",
        "1.running_var",
        "1.num_batches_tracked",
    ]
