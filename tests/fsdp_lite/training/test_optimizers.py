"""Optimizers step on shards only where that gives the plain result, and with their own state."""

import copy
import functools
import io
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_lite import FSDP, load_checkpoint, save_checkpoint
from fsdp_lite._training import order
from fsdp_lite._training.optimizers import Need, named_need


def layer():
    return nn.Linear(6, 6, bias=False)  # shards of equal size, which no size check tells apart


@pytest.mark.parametrize(
    ("need", "names"),
    [
        (Need.WHOLE_TENSORS, ["Lamb", "AdaFactor", "MuonWithAuxAdam", "DistributedShampoo"]),
        (Need.NORMS, ["FusedLAMB", "Lamb8bit", "ShardedLars"]),
        (Need.NOTHING, ["LambdaSGD", "ScalarSGD", "FusedAdam"]),
    ],
)
def test_what_the_name_of_a_base_class_says(need, names):
    subclasses = (type("Mine", (type(name, (), {}),), {}) for name in names)
    assert {named_need(subclass()) for subclass in subclasses} == {need}


class Scaled(torch.optim.Optimizer):
    """Steps by a factor that it computes from each parameter."""

    def __init__(self, parameters, factor):
        super().__init__(parameters, {})
        self.factor = factor

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad * self.factor(parameter))


class Lookahead(torch.optim.Optimizer):
    """Like most wrappers of an optimizer, it skips the `__init__` of its base."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, {}
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}
        self._patch_step_function()

    def step(self):
        self.inner.step()


class FusedLAMB(Scaled):
    pass


class FusedLARS(torch.optim.SGD):
    """Takes its norms after the step of its base, which runs the step hooks too."""

    def __init__(self, parameters, factor):
        torch.optim.SGD([torch.zeros(1)])  # torch adds the hooks to a class with its first instance
        super().__init__(parameters, lr=0.1)
        self.factor = factor

    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.div_(self.factor(parameter))


def summed(value):
    dist.all_reduce(value)
    return value


@pytest.mark.parametrize(
    ("kind", "factor", "message"),
    [
        (FusedLAMB, lambda p: 1, "FusedLAMB needs whole parameters"),
        (FusedLARS, lambda p: 2, "FusedLARS needs whole parameters"),
        (Scaled, lambda p: p.size(1), "dimension 1 needs the whole of 'weight'.*If Scaled needs"),
        (Scaled, lambda p: p.norm(), "reduction of this rank's shard of 'weight'"),
        (Scaled, lambda p: min(1 / p.norm().item(), 10), "reduction of this rank's shard"),
    ],
    ids=["by_name", "around_its_base", "by_its_shape", "by_its_norm", "by_its_norm_as_a_number"],
)
def test_an_optimizer_that_needs_whole_tensors_is_refused(twins, kind, factor, message):
    pair = twins(layer, FSDP)
    pair.both()
    with pytest.raises(RuntimeError, match=f"{message}.*NO_SHARD"):
        kind(pair.wrapped.parameters(), factor).step()
    pair.assert_same_state()


def test_an_optimizer_that_all_reduces_its_sums(twins):
    pair = twins(layer, FSDP)
    for kind, factor in [
        (Scaled, lambda p: summed(p.square().sum())),
        (Scaled, lambda p: summed(p.new_tensor(p.square().sum().item())).item()),
        (FusedLAMB, lambda p: summed(p.square().sum())),
        (FusedLARS, lambda p: summed(p.square().sum())),
        (
            type("Lamb", (Scaled,), {"supports_shards": True}),
            lambda p: summed(p.square().sum()),
        ),
    ]:
        whole = kind(pair.plain.parameters(), lambda p: p.square().sum())
        pair.optimizers = [whole, kind(pair.wrapped.parameters(), factor)]
        pair.train()


def test_local_sums_that_a_step_only_records(twins, caplog):
    pair, sums = twins(layer, FSDP), []

    def record(p):
        sums.append(p.grad.square().sum().item())
        return 0.1

    pair.optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in pair.models]
    pair.optimizers[1].register_step_pre_hook(lambda *_: record(pair.wrapped.weight) and None)
    pair.both()
    pair.step()
    assert not caplog.text
    pair.optimizers[1] = type("Recording", (Scaled,), {})(pair.wrapped.parameters(), record)
    pair.both()
    expected = pair.plain.weight.grad.square().sum()
    pair.step()
    torch.testing.assert_close(summed(expected.new_tensor(sums[-1])), expected)
    assert "Recording reads a sum or norm of this rank's shard of 'weight'" in caplog.text


def test_a_sum_that_a_step_keeps_is_saved_as_a_float(twins):
    def record(p):
        optimizer.param_groups[0]["last"] = p.grad.sum().item() / 2
        return 0.1

    pair, file = twins(layer, FSDP), io.BytesIO()
    pair.both()
    optimizer = Scaled(pair.wrapped.parameters(), record)
    optimizer.step()
    torch.save(optimizer.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert saved["param_groups"][0]["last"] == pair.wrapped.weight.grad.sum().item() / 2


def test_strict_shards_refuses_a_norm_that_a_step_reads_as_a_float(twins):
    pair = twins(layer, functools.partial(FSDP, strict_shards=True))
    pair.both()
    optimizer = Scaled(pair.wrapped.parameters(), lambda p: math.sqrt(p.detach().square().sum()))
    with pytest.raises(RuntimeError, match=r"Scaled reads a sum or norm.*NO_SHARD"):
        optimizer.step()
    assert pair.wrapped.weight.detach().norm().item() > 0  # outside a step, it is only a number
    pair.assert_same_state()


def test_torchs_elementwise_optimizers_pass_the_checks_in_a_subclass(twins):
    pair = twins(lambda: nn.Linear(6, 3), functools.partial(FSDP, strict_shards=True))
    names = ["SGD", "AdamW", "Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RMSprop", "Rprop"]
    for name, options in [
        *((name, {"foreach": foreach}) for name in names for foreach in (False, True)),
        ("Adam", {"fused": True, "amsgrad": True}),
    ]:
        print(name, options)
        kind = type("Mine", (getattr(torch.optim, name),), {})
        pair.optimizers = [kind(model.parameters(), **options) for model in pair.models]
        pair.both()
        pair.step()


def test_shards_are_guarded_again_after_a_step_that_raised(twins):
    pair = twins(layer, FSDP)
    pair.both()
    pair.optimizers[1].param_groups[0]["lr"] = "fast"
    with pytest.raises(TypeError):
        pair.optimizers[1].step()
    pair.both()
    with pytest.raises(RuntimeError, match="summon_full_params"):
        pair.wrapped.weight[0, 0]


@pytest.fixture
def trained(twins):
    pair = twins(layer, FSDP)
    pair.optimizers = [torch.optim.Adam(model.parameters(), 0.05) for model in pair.models]
    pair.train()
    return pair


def resume(pair, state):
    pair.optimizers[1] = torch.optim.Adam(pair.wrapped.parameters(), 0.05)
    pair.optimizers[1].load_state_dict(state)


def state_of_rank_0(optimizer, folder):
    if dist.get_rank() == 0:
        torch.save(optimizer.state_dict(), folder / "state")
    dist.barrier()
    return torch.load(folder / "state")


def test_the_state_of_one_rank_is_refused_on_all(trained, tmp_path):
    resume(trained, state_of_rank_0(trained.optimizers[1], tmp_path))
    trained.both()
    with pytest.raises(RuntimeError, match=r"optimizer state that was loaded.*save_checkpoint"):
        trained.optimizers[1].step()
    with pytest.raises(RuntimeError, match=r"optimizer state that was loaded"):
        save_checkpoint(tmp_path / "checkpoint", trained.wrapped, trained.optimizers[1])
    trained.assert_same_state()


def test_state_from_a_checkpoint_says_which_shards_it_is_for(with_comms, trained, tmp_path):
    save_checkpoint(tmp_path, trained.wrapped, trained.optimizers[1])
    optimizer = torch.optim.Adam(trained.wrapped.parameters())
    load_checkpoint(tmp_path, trained.wrapped, optimizer)
    stamp = optimizer.state_dict()["param_groups"][0]["fsdp_lite_shards"]
    assert stamp.startswith(f"shard {with_comms.rank} of 2")


def test_each_rank_resumes_from_its_own_state(with_comms, trained, tmp_path):
    torch.save(trained.optimizers[1].state_dict(), tmp_path / str(with_comms.rank))
    resume(trained, torch.load(tmp_path / str(with_comms.rank)))
    trained.train()


def test_a_wrapper_steps_and_passes_on_the_check_of_its_state(trained, tmp_path):
    trained.optimizers[1] = Lookahead(trained.optimizers[1])
    trained.train()
    resume(trained, state_of_rank_0(trained.optimizers[1].inner, tmp_path))
    with pytest.raises(RuntimeError, match="optimizer state that was loaded"):
        Lookahead(trained.optimizers[1]).step()


def test_the_state_of_one_ranks_master_weights_is_refused(trained, tmp_path):
    master = trained.wrapped.weight.detach().float().requires_grad_()
    master.grad = master.detach() * 2
    optimizer = torch.optim.Adam([master])
    optimizer.step()
    optimizer.load_state_dict(state_of_rank_0(optimizer, tmp_path))
    with pytest.raises(RuntimeError, match="optimizer state that was loaded"):
        optimizer.step()


def test_one_rank_may_load_its_own_state_alone(with_comms, trained, monkeypatch):
    monkeypatch.setattr(order, "_PATIENCE", 0.05)
    if with_comms.rank == 0:
        resume(trained, copy.deepcopy(trained.optimizers[1].state_dict()))
    trained.train()


def test_swapped_states_are_refused(with_comms, trained, tmp_path):
    torch.save(trained.optimizers[1].state_dict(), tmp_path / str(with_comms.rank))
    dist.barrier()
    resume(trained, torch.load(tmp_path / str(1 - with_comms.rank)))
    message = f"is for shard {1 - with_comms.rank} of 2.*holds shard {with_comms.rank} of 2"
    with pytest.raises(RuntimeError, match=message):
        trained.optimizers[1].step()


def test_own_state_under_the_groups_of_rank_0(with_comms, trained, tmp_path, caplog):
    groups = state_of_rank_0(trained.optimizers[1], tmp_path)["param_groups"]
    resume(trained, {**trained.optimizers[1].state_dict(), "param_groups": groups})
    trained.train()
    assert ("has changed since it was saved" in caplog.text) == (with_comms.rank == 1)


def test_state_without_a_stamp_loads_if_it_fits(trained):
    state = copy.deepcopy(trained.optimizers[1].state_dict())
    del state["param_groups"][0]["fsdp_lite_shards"]
    resume(trained, state)
    trained.train()
    state["state"][0]["exp_avg"] = state["state"][0]["exp_avg"][:5]
    resume(trained, state)
    message = f"has 5 elements, but .* has {trained.wrapped.weight.numel()}.*save_checkpoint"
    with pytest.raises(RuntimeError, match=message):
        trained.optimizers[1].step()


def test_the_state_of_whole_parameters_is_cut_to_shards(trained):
    trained.optimizers[1].load_state_dict(copy.deepcopy(trained.optimizers[0].state_dict()))
    trained.train()
