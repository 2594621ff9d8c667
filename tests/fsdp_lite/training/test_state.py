import functools
import io

import pytest
import torch
from torch import nn

from fsdp_lite import (
    DDP,
    FSDP,
    MixedPrecision,
    ModuleWrapPolicy,
    full_state_dict,
    load_checkpoint,
    load_full_state_dict,
    save_checkpoint,
)
from fsdp_lite._training.shards import plain_buffers, plain_parameters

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
        if state < 0:
            raise OverflowError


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


def adds_a_key(module, state, prefix, metadata):
    state[f"{prefix}note"] = module.notes[0]


def reads_that_key(module, state, prefix, *rest):
    module.notes[0] = state.pop(f"{prefix}note")


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda state: state.pop("3._extra_state"), ValueError, "'3._extra_state' is missing"),
        (lambda state: state.pop("2.bias"), ValueError, "'2.bias' is missing"),
        (lambda state: state.update({"3.odd": 1}), ValueError, "'3.odd' is not in the model"),
        (lambda state: state.update({"3._extra_state": -1}), OverflowError, None),
        (lambda state: state.update({"2.bias": torch.ones(5).to_sparse()}), Exception, None),
    ],
    ids=["no_extra_state", "missing", "unexpected", "setter_raises", "cannot_be_copied"],
)
def test_a_late_refusal_changes_nothing(with_comms, spoil, error, message):
    def with_hooks(seed):
        model = build(seed)
        model.notes = [seed]
        model.register_state_dict_post_hook(adds_a_key)
        model.register_load_state_dict_pre_hook(reads_that_key)
        return model

    for wrap in (by_layer, DDP):
        model, state = wrap(with_hooks(0)), with_hooks(1).state_dict()
        spoil(state)
        with pytest.raises(error, match=message):
            load_full_state_dict(model, state)
        assert_same(full_state_dict(model), with_hooks(0).state_dict())


def test_a_checkpoint_that_one_ranks_extra_state_refuses_changes_nothing(with_comms, tmp_path):
    save_checkpoint(tmp_path, build(1))
    model = by_layer(build(0))
    if with_comms.rank == 1:
        model[3].set_extra_state = lambda state: Counter.set_extra_state(model[3], -state)
    with pytest.raises(RuntimeError, match="OverflowError"):
        load_checkpoint(tmp_path, model)
    assert_same(full_state_dict(model), build(0).state_dict())


def scaled(values):
    model = nn.Linear(2, 2)
    model.register_buffer("scale", torch.tensor(values))
    return FSDP(model, mixed_precision=MixedPrecision(buffer_dtype=torch.bfloat16))


def test_a_state_dict_has_buffers_unrounded(with_comms):
    model = scaled([1001.0 + with_comms.rank, 1003.0])
    model.scale[1] = 7
    assert model.scale.dtype == torch.bfloat16
    torch.testing.assert_close(model.state_dict()["scale"], torch.tensor([1001.0, 7.0]))


def test_loaded_buffers_stay_unrounded(with_comms, tmp_path):
    saved, loaded, resumed = scaled([1001.0]), scaled([0.0]), scaled([0.0])
    load_full_state_dict(loaded, full_state_dict(saved))
    save_checkpoint(tmp_path, loaded)
    load_checkpoint(tmp_path, resumed)
    assert (resumed.scale.item(), full_state_dict(resumed)["scale"].item()) == (1000, 1001)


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


@each_wrapper
def test_plain_names(with_comms, wrap):
    plain, model = build(0), wrap(build(0))
    expected = [(name, p.shape) for name, p in plain.named_parameters(remove_duplicate=False)]
    assert [(name, p.shape) for name, p in plain_parameters(model).items()] == expected
    assert list(plain_buffers(model)) == [
        "1.running_mean",
        "1.running_var",
        "1.num_batches_tracked",
    ]
