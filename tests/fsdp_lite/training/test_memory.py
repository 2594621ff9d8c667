"""When whole parameters exist, and when collectives start."""

import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from fsdp_lite import FSDP, ModuleWrapPolicy, ShardingStrategy, full_state_dict
from fsdp_lite._training.flat import Flat
from pytest_distgpu import record_collectives

POLICY = ModuleWrapPolicy({nn.Linear})


def stack(**options):
    return nn.Sequential(*(nn.Linear(8, 8, **options) for _ in range(4)))


def watch_buffers(layers):
    """A function that counts the storages of whole weights that are still alive."""
    gc.disable()  # they must go by reference count
    seen = []
    for layer in layers:
        layer.register_forward_hook(
            lambda m, *_: seen.append(StorageWeakRef(m.weight.untyped_storage()))
        )
    return lambda: sum(not storage.expired() for storage in seen)


@pytest.mark.parametrize(("strategy", "kept"), [("FULL_SHARD", 0), ("SHARD_GRAD_OP", 4)])
def test_whole_weights_are_freed(with_comms, monkeypatch, strategy, kept):
    # A thread of gloo's lets go of what it has filled in its own time, so watch a copy.
    finish_gather = Flat.finish_gather
    monkeypatch.setattr(Flat, "finish_gather", lambda *args: finish_gather(*args).clone())
    layers = stack()
    alive = watch_buffers(layers)
    model = FSDP(layers, auto_wrap_policy=POLICY, sharding_strategy=ShardingStrategy[strategy])
    x = torch.randn(2, 8)
    loss = model(x).sum()
    assert alive() == kept
    loss.backward()
    assert alive() == 0
    loss = model(x).sum()
    del loss  # a forward with no backward
    assert alive() == 0
    with torch.no_grad():
        output = model(x)
    assert (alive(), output.requires_grad) == (0, False)


def test_gathers_start_one_unit_ahead(with_comms):
    layers = stack()
    forward, backward = [], []

    def note(module, args, output):
        forward.append(len(calls))
        output.register_hook(lambda _: backward.append(len(calls)))

    for layer in layers:
        layer.register_forward_hook(note)
    model = FSDP(layers, auto_wrap_policy=POLICY)
    for _ in range(2):  # the first step shows the order
        forward.clear()
        backward.clear()
        with record_collectives() as calls:
            model(torch.randn(2, 8)).sum().backward()
    gather = forward[-1] // 4  # calls in one gather
    assert forward == [2 * gather, 3 * gather, 4 * gather, 4 * gather]
    # As backward comes to each layer: it is gathered, and the one after it is being reduced.
    assert backward[1:] == [6 * gather + 1, 7 * gather + 2, 8 * gather + 3]


def traffic(model, action):
    with record_collectives() as calls:
        action(model, torch.randn(2, 8)).sum().backward()
    return sum(call.nbytes for call in calls)


def test_frozen_parameters_send_no_gradient(with_comms):
    model = FSDP(nn.Linear(8, 500))
    partly = nn.Linear(8, 500)
    partly.weight.requires_grad_(False)
    saved = traffic(model, FSDP.__call__) - traffic(FSDP(partly), FSDP.__call__)
    assert saved > 4 * 1900


def test_a_checkpoint_adds_no_traffic_and_still_saves_memory(with_comms):
    def build():
        return nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))

    policy = ModuleWrapPolicy({nn.Sequential})
    plain, model = (FSDP(build(), auto_wrap_policy=policy) for _ in range(2))
    model.module.forward = lambda x: checkpoint(model[0], x, use_reentrant=False)
    hidden = []
    model[0][1].register_forward_hook(
        lambda m, x, y: hidden.append(StorageWeakRef(y.untyped_storage()))
    )
    assert traffic(model, FSDP.__call__) == traffic(plain, FSDP.__call__)
    output = model(torch.randn(2, 8))
    assert output.requires_grad and hidden[-1].expired()


def test_a_checkpoint_of_several_units_gathers_each_once_in_backward(with_comms):
    plain, model = (FSDP(stack(), auto_wrap_policy=POLICY) for _ in range(2))
    layers = nn.Sequential(*model, nn.Tanh())
    model.module.forward = lambda x: checkpoint(layers, x, use_reentrant=False)
    assert traffic(model, FSDP.__call__) == traffic(plain, FSDP.__call__)


def test_backward_frees_each_checkpoint_as_it_leaves_it(with_comms, monkeypatch):
    finish_gather, gathered, alive = Flat.finish_gather, [], []

    def watched(*args):
        buffer = finish_gather(*args).clone()
        gathered.append(StorageWeakRef(buffer.untyped_storage()))
        alive.append(sum(not storage.expired() for storage in gathered))
        return buffer

    monkeypatch.setattr(Flat, "finish_gather", watched)
    model = FSDP(nn.Sequential(*stack(), *stack()), auto_wrap_policy=POLICY)
    model.module.forward = lambda x: checkpoint_sequential(list(model), 4, x, use_reentrant=False)
    gc.disable()
    model(torch.randn(2, 8)).sum().backward()
    assert (len(alive), max(alive)) == (16, 2)


def test_building_from_meta_holds_one_unit_at_a_time(with_comms):
    layers = stack(device="meta")
    parameters = list(layers.parameters())
    whole = []

    def init(module):
        whole.append(
            sum(type(p) is nn.Parameter and p.dim() == 2 and not p.is_meta for p in parameters)
        )
        module.to_empty(device="cpu", recurse=False)
        module.reset_parameters()

    torch.manual_seed(with_comms.rank)
    model = FSDP(layers, auto_wrap_policy=POLICY, param_init_fn=init)
    assert whole == [1, 1, 1, 1]
    torch.manual_seed(0)
    torch.testing.assert_close(full_state_dict(model), stack().state_dict(), rtol=0, atol=0)


def test_meta_uses_reset_parameters_and_keeps_ties(twins):
    def build():
        model = nn.Sequential(
            nn.Linear(6, 6),
            nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True),
            nn.BatchNorm1d(6).eval(),
            nn.Linear(6, 6),
        )
        model[3].weight = model[0].weight
        return model

    def wrap(_):
        with torch.device("meta"):
            model = build().double()
        return FSDP(model, auto_wrap_policy=POLICY)

    pair = twins(build, wrap)
    state = full_state_dict(pair.wrapped)
    assert state["0.weight"] is state["3.weight"]
    assert state["2.running_var"].eq(1).all()
    assert state["1.self_attn.out_proj.bias"].eq(0).all()  # set by the parent of its unit
    pair.plain.load_state_dict(state)
    pair.train(lambda model, x: model(x[:, None] * x[:, :, None]).square().mean().backward())
