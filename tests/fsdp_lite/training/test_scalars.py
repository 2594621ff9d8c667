"""Ranks that compute on their shards with different scalars are told."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn

from fsdp_lite import FSDP, full_state_dict, load_checkpoint, local_shard, save_checkpoint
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
        with refused(), torch.no_grad():
            model(torch.ones(4))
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
            local_shard(model.weight).mul_(own)
            with record_collectives() as calls:
                optimizer.step()
                backward(model)
            counts.append(len(calls))
    assert counts == [3] * 4  # the gather, the reduction and the vote
    full_state_dict(model)


def test_a_ranks_own_work_on_what_is_not_yet_in_the_model(with_comms, tmp_path):
    own, model = 1.0 + with_comms.rank, trained(with_comms.device)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.step()
    weight, momentum = model.weight.data, optimizer.state[model.weight]["momentum_buffer"]
    torch.save(weight, file := tmp_path / str(own))
    for work in (
        lambda: momentum.mul_(own),
        lambda: with_comms.rank or momentum.copy_(weight),
        lambda: weight.copy_(torch.load(file) * own),
    ):
        work()
        optimizer.step()
        with refused():
            full_state_dict(model)
    if with_comms.rank:
        torch.zeros_like(weight).to(torch.float64, non_blocking=True)
        local_shard(torch.load(file) * own)
    full_state_dict(model)


@pytest.mark.world_size(2, device="cpu")
def test_compiled_code_is_checked_at_each_call(with_comms):
    def decay(parameter, factor):
        parameter.copy_(parameter * factor)

    own, model = 1.0 + with_comms.rank, trained("cpu")
    with pytest.raises(RuntimeError, match=r"Leave out fullgraph=True.*local_shard"):
        torch.compile(lambda p: p * 2, backend="aot_eager", fullgraph=True)(model.weight)
    cache = torch._functorch._aot_autograd.autograd_cache  # Inductor's; other errors are logged
    with pytest.raises(cache.BypassAOTAutogradCache, match="FSDPTensor"):
        cache.AOTAutogradCachePickler(torch.fx.symbolic_trace(nn.Identity())).dumps(model.weight)
    compiled = torch.compile(decay, backend="aot_eager")
    with torch.no_grad():
        for convert in (float, torch.tensor):
            compiled(model.weight, convert(1.0))
            model(torch.ones(4))
            compiled(model.weight, convert(own))
            with refused():
                model(torch.ones(4))


@pytest.mark.gpu
@pytest.mark.world_size(2)
def test_a_cuda_graph_is_checked_at_each_replay(with_comms):
    own, model = 1.0 + with_comms.rank, trained(with_comms.device)
    number = torch.ones((), device=with_comms.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=number, capturable=True)
    optimizer.step()
    for write in (optimizer.step, lambda: model.weight.data.copy_(model.weight.data * number)):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            write()
        number.fill_(1)
        graph.replay()
        full_state_dict(model)
        number.fill_(own)
        graph.replay()
        with refused():
            full_state_dict(model)


@pytest.mark.world_size(2, device="cpu")
def test_no_save_follows_the_error_until_a_load(with_comms, tmp_path):
    model = trained("cpu")
    good = full_state_dict(model)
    save_checkpoint(tmp_path, model)
    for load in (lambda: load_checkpoint(tmp_path, model), lambda: model.load_state_dict(good)):
        loss = model(torch.ones(4)).sum()
        model.clip_grad_norm_(1.0 + with_comms.rank)
        with refused():
            loss.backward()
        model.load_state_dict({"bias": good["bias"]}, strict=False)
        with pytest.raises(RuntimeError, match=r"Cannot save.*load_checkpoint"):
            save_checkpoint(tmp_path, model)
        load()
        torch.testing.assert_close(full_state_dict(model), good)
        save_checkpoint(tmp_path, model)


def test_ranks_that_load_states_with_their_rows_in_other_orders(with_comms):
    model = trained(with_comms.device)
    state = full_state_dict(model)
    model.load_state_dict({**state, "weight": state["weight"].roll(with_comms.rank, 0)})
    with refused():
        full_state_dict(model)


def test_the_digest_rides_beside_weights_of_any_dtype(with_comms):
    layer = nn.Linear(4, 4, dtype=torch.float16).requires_grad_(False)
    model = FSDP(copy.deepcopy(layer), device_id=with_comms.device)
    layer.load_state_dict(full_state_dict(model))
    x = torch.ones(4, device=with_comms.device)
    with torch.autocast("cpu", torch.bfloat16, enabled=x.is_cpu):
        assert torch.equal(model(x.half()), layer.to(x.device)(x.half()))


def test_ranks_that_load_different_states(with_comms):
    torch.manual_seed(with_comms.rank)
    model, plain = trained(with_comms.device), nn.Linear(4, 4, device=with_comms.device)
    model.load_state_dict(plain.state_dict())
    with refused():
        full_state_dict(model)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[model.weight]["momentum_buffer"] = plain.weight.detach()
    optimizer.step()
    with refused():
        full_state_dict(model)


def test_numbers_that_are_not_pythons(with_comms):
    own, model = 1.0 + with_comms.rank, trained(with_comms.device)
    weights = [model.weight.data, model.bias.data]
    scaled = torch.optim.SGD(model.parameters(), fused=True)
    scaled.grad_scale = torch.tensor(own, device=with_comms.device)
    for work in (
        torch.optim.Adam(model.parameters(), lr=np.float32(own)).step,
        scaled.step,
        lambda: torch._foreach_addcmul_(weights, weights, weights, torch.full((2,), own)),
    ):
        work()
        with refused():
            full_state_dict(model)


def test_ranks_that_write_different_things_save_nothing(with_comms, tmp_path):
    rank = with_comms.rank
    for write in (
        lambda model: rank or model.weight.data.zero_(),
        lambda model: rank or model.weight.grad.neg_(),
        lambda model: [model.weight, model.bias][rank % 2].data.mul_(2),
        lambda model: (torch.Tensor.sin_ if rank else torch.Tensor.neg_)(model.weight.data),
    ):
        write(model := trained(with_comms.device))
        with refused():
            save_checkpoint(tmp_path, model)


def test_copies_that_the_ranks_took_at_different_steps(with_comms, tmp_path):
    def pickled(value):
        torch.save(value, file := tmp_path / str(with_comms.rank))
        return torch.load(file)

    model, kept = trained(with_comms.device), []
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for _ in range(2):
        backward(model)
        optimizer.step()
        weight = model.weight.detach()
        kept.append([pickled(optimizer.state_dict()), weight.clone(), copy.deepcopy(weight)])
    state, *weights = kept[with_comms.rank % 2]
    for weight in weights:
        model.weight.data.copy_(weight.double())
        with refused():
            full_state_dict(model)
    optimizer.load_state_dict(state)
    optimizer.step()
    with refused():
        full_state_dict(model)


def test_flat_optimizer_states_of_different_steps(with_comms):
    model = trained(with_comms.device)
    optimizer = torch.optim.RMSprop(model.parameters())
    step, flat = torch.tensor(1.0 + with_comms.rank), local_shard(model.weight).abs()
    optimizer.state[model.weight].update(step=step, square_avg=flat)
    optimizer.step()
    with refused():
        full_state_dict(model)


def test_a_step_hook_on_one_rank(with_comms):
    model, seen = trained(with_comms.device), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    expected = full_state_dict(model)["weight"] - 0.5
    if with_comms.rank == 0:
        optimizer.register_step_pre_hook(lambda stepped, *_: seen.append(len(stepped.state)))
        optimizer.register_step_post_hook(lambda stepped, *_: seen.append(len(stepped.state)))
    optimizer.step()
    torch.testing.assert_close(full_state_dict(model)["weight"], expected)
    assert seen == ([] if with_comms.rank else [0, 2])


def test_gradients_that_only_some_ranks_zeroed_after_no_sync(with_comms):
    class Either(nn.Linear):
        def forward(self, x):
            return self.weight * x if with_comms.rank else self.bias * x

    model = FSDP(Either(4, 4), device_id=with_comms.device)
    with model.no_sync():
        backward(model)
    model.zero_grad(set_to_none=False)
    backward(model)
    model.weight.grad.mul_(with_comms.world_size)
    full_state_dict(model)
    assert model.weight.grad.mean().item() == pytest.approx(with_comms.world_size - 1)


@pytest.mark.world_size(2, device="cpu")
def test_a_gradient_that_one_rank_discards(with_comms):
    for discard in (lambda p: p.grad.zero_(), lambda p: setattr(p, "grad", None)):
        for accumulates in (False, True):
            model = trained("cpu")
            if with_comms.rank:
                discard(model.weight)
            with pytest.raises(RuntimeError, match=r"same (writes|values).*local_shard"):
                if accumulates:
                    backward(model)
                torch.optim.SGD(model.parameters()).step()
                full_state_dict(model)
            model._unit.flats[0].ledger.take()  # the next model shares it
