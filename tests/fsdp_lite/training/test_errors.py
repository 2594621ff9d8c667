"""What cannot equal plain training is refused, with the way out."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn

from fsdp_lite import DDP, FSDP, MixedPrecision, ModuleWrapPolicy, ShardingStrategy, SizeWrapPolicy

by_layer = functools.partial(FSDP, auto_wrap_policy=ModuleWrapPolicy({nn.Linear}))
X = torch.ones(2, 6)


def mlp():
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.LayerNorm(6))


def steps_before_backward(model):
    model(X).sum().backward()
    loss = model(X).sum()
    torch.optim.SGD(model.parameters()).step()
    loss.backward()


def changes_a_saved_activation(model):
    model[1].module.register_forward_hook(lambda module, args, output: args[0].add_(1) * output)
    model(X).sum().backward()


def trains_while_summoned(model):
    with FSDP.summon_full_params(model):
        model(X).sum().backward()


def differentiates_a_gradient(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's, about a reference cycle
        model(X).sum().backward(create_graph=True)
    (model(X).sum() + model[0].weight.grad.square().sum()).backward()


MISUSES = [
    (lambda m: (m(X).sum() + m[0].weight.norm()).backward(), "uses '0.weight' outside"),
    (lambda m: torch.autograd.grad(m(X).sum(), list(m.parameters())), "cannot return the grad"),
    (lambda m: (m[0].bias.register_hook(print), m(X)), "'0.bias' has a gradient hook"),
    (lambda m: torch.vmap(m)(X), "inside a torch.func transform"),
    (lambda m: m.module(X), "'2.weight' was called outside the forward"),
    (lambda m: m.module.state_dict(), "only a shard of '2.weight'"),
    (lambda m: m.double()(X), "Move and cast a model before wrapping"),
    (lambda m: setattr(m[2], "bias", nn.Parameter(X)), "replace or remove the parameter 'bias'"),
    (lambda m: (m.append(nn.Linear(6, 1)), m(X)), "'3' got its parameters after"),
    (steps_before_backward, "modified by an inplace operation between a forward and its backward"),
    (changes_a_saved_activation, "needed for gradient computation has been modified"),
    (differentiates_a_gradient, "cannot differentiate through the `.grad`"),
    (trains_while_summoned, "Run forward and backward outside it"),
]


def test_misuse_of_a_wrapped_model(with_comms):
    for misuse, message in MISUSES:
        with pytest.raises(RuntimeError, match=message):
            misuse(by_layer(mlp()))
    model = by_layer(mlp())
    for module in (model, model.module):
        with pytest.raises(TypeError, match="full_state_dict"):
            copy.deepcopy(module)


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
def test_models_that_cannot_be_wrapped(with_comms):
    aliased = mlp()
    aliased[1].weight = nn.Parameter(aliased[0].weight.t())
    bare = nn.ParameterList([torch.empty(3, device="meta")])
    for module, options, message in [
        (FSDP(mlp()), {}, "already wrapped by FSDP"),
        (DDP(mlp()), {}, "already wrapped by DDP"),
        (torch.jit.script(mlp()), {}, "TorchScript"),
        (nn.LazyLinear(3), {}, "run one forward before wrapping"),
        (nn.Embedding(3, 3, max_norm=1), {}, "has max_norm"),
        (aliased, {}, "'0.weight' and '1.weight' are two parameters in the same memory"),
        (bare, {}, "ParameterList has no reset_parameters"),
        (nn.Linear(2, 2, device="meta"), {"param_init_fn": id}, "gave it no value"),
        (mlp()[: 2 + with_comms.rank], {}, "where rank 1 has '2.weight'"),
    ]:
        with pytest.raises(ValueError, match=message):
            FSDP(module, **options)
    hooked = mlp()
    hooked[1].bias.register_hook(print)
    with pytest.raises(RuntimeError, match=r"'1\.bias' has a gradient hook"):
        FSDP(hooked)
    assert type(aliased[0].weight) is type(hooked[0].weight) is nn.Parameter


def test_bad_options(with_comms):
    model = mlp()
    hybrid = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}
    for options, message in [
        ({"sharding_strategy": "full"}, "FULL_SHARD, SHARD_GRAD_OP, HYBRID_SHARD, NO_SHARD"),
        ({"mixed_precision": torch.bfloat16}, "must be a fsdp_lite.MixedPrecision"),
        ({"auto_wrap_policy": {nn.Linear}}, "such as ModuleWrapPolicy"),
        ({"process_group": [0, 1]}, "must be a ProcessGroup"),
        ({"process_group": with_comms.group, **hybrid}, "shard_group, replicate_group"),
    ]:
        with pytest.raises(TypeError, match=message):
            FSDP(model, **options)
    with pytest.raises(ValueError, match="only this rank in common"):
        FSDP(model, (with_comms.group, with_comms.group), **hybrid)
    assert type(model[0].weight) is nn.Parameter


def test_bad_input_without_ranks():
    for wrap in (FSDP, DDP):
        with pytest.raises(RuntimeError, match="init_process_group"):
            wrap(mlp())
        with pytest.raises(TypeError, match=r"expected an nn\.Module"):
            wrap(mlp)
    with pytest.raises(TypeError, match="a set of module classes"):
        ModuleWrapPolicy(nn.Linear)
    with pytest.raises(ValueError, match="at least 1"):
        SizeWrapPolicy(0)
    with pytest.raises(TypeError, match="param_dtype must be a floating-point dtype"):
        MixedPrecision("bf16")
    with pytest.raises(TypeError, match="cast_forward_inputs must be True or False"):
        MixedPrecision(cast_forward_inputs="no")


def test_different_models_are_named_without_numpy(with_comms, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "numpy", None, raising=False)
    with pytest.raises(ValueError, match=r"rank 0 has 'weight' of shape \(2, 2\)"):
        FSDP(nn.Linear(2, 2 + with_comms.rank))


@pytest.mark.world_size(1)
def test_a_torch_that_hides_checkpoints_is_refused(with_comms, monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
    with pytest.raises(RuntimeError, match=r"Install torch 2\.8 or later"):
        FSDP(nn.Linear(2, 2))
