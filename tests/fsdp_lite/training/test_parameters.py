"""Outside forward, an operation on a parameter gives the plain result, or names the way out."""

import copy
import functools
import io
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from fsdp_lite import FSDP, ShardingStrategy, full_state_dict, local_shard, save_checkpoint
from fsdp_lite._training.cut import Edges
from pytest_distgpu import record_collectives


def mlp():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 4))


def each(**named):
    """One launch for all the cases, which names the one that fails."""
    for name, case in named.items():
        print("case:", name)
        yield case


def as_plain(value):
    """Of what an operation returned. A sharded tensor is gathered."""
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    if isinstance(value, torch.Tensor):
        return torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
    return value


def test_the_edges_of_all_ranks_divide_the_elements():
    for chunk, offset, numel in [(c, o, n) for c in (1, 4) for o in range(6) for n in range(11)]:
        ranks = (offset + numel) // chunk + 2
        spans = []
        for rank in range(ranks):
            groups = type("Groups", (), {"shard_count": ranks, "shard_index": rank})
            edges = Edges.within(chunk, offset, numel, groups)
            spans.append(list(range(numel))[edges.span])
        assert spans == [
            [i for i in range(numel) if (offset + i) // chunk == r] for r in range(ranks)
        ]
        assert all(spans[edges.holders]) or not numel
        assert sum(map(len, spans[edges.holders])) == numel


class Tagged(nn.Parameter):
    def tag(self):
        return self.note


def test_a_parameter_keeps_its_identity_type_and_shape(with_comms):
    shapes = [(), (3,), (3, 2), (0, 2), (1, 2, 3, 2)]
    plain = nn.ParameterList([*(torch.ones(shape) for shape in shapes), Tagged(torch.ones(4))])
    before = list(plain)
    before[-1].note = "kept"
    graph = sum(parameter.square().sum() for parameter in before)  # it holds them all
    model = FSDP(plain)
    del graph
    with record_collectives() as calls:
        assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
        assert all(isinstance(p, nn.Parameter) for p in before)
        assert [p.shape for p in before] == [*shapes, (4,)]
        assert (len(before[2]), before[2].t().shape, before[4][0, 1].numel()) == (3, (2, 3), 6)
        assert (isinstance(before[-1], Tagged), before[-1].tag()) == (True, "kept")
        assert "shape=(3, 2), from '2'" in repr(before[2])
        assert model.to("cpu").float().module.cpu()[2] is before[2]
    assert calls == []


@pytest.mark.world_size(3)
def test_reading_gives_the_plain_result(twins):
    pair = twins(mlp, FSDP)
    pair.both()
    for read in each(
        count=lambda w, b: w.numel() + w.grad.shape[1],
        norm=lambda w, b: [w.norm(), w.norm(1).item(), b.norm(math.inf), b.norm(-1), b.norm(0)],
        totals=lambda w, b: [w.sum(), b.mean(), b.max(), b.min(), w.amax(), w.std(), w.prod()],
        narrow_totals=lambda w, b: [w.bfloat16().sum(), w.half().norm(dtype=torch.float32)],
        counts=lambda w, b: [(w > 0).sum(), (b > 9).any(), b.isfinite().all(), (9 * w).int().sum()],
        batched=lambda w, b: torch._foreach_norm([w, torch.ones_like(b).sort().values, b.grad]),
        along_a_dimension=lambda w, b: [w.norm(dim=1), w.mean(0, keepdim=True), *w.max(1)],
        concatenated=lambda w, b: torch.cat([w.grad.flatten(), b.grad]).norm(),
        products=lambda w, b: [w @ w.T, nn.functional.linear(b, w), w * b, torch.linalg.det(w)],
        indexed=lambda w, b: [w[1], w[:, 2:4], w[w > 0], w[[3, 1]], list(b), w.flatten().topk(3)],
        as_python=lambda w, b: [w.tolist(), float(w.detach()[1, 2]), f"{b[0]:.3f} {b.sum():.3f}"],
        as_numpy=lambda w, b: w.detach().cpu().numpy().tolist(),
        compared=lambda w, b: [torch.equal(w, w.grad), torch.allclose(w, w + 0), bool(b[0])],
        reinterpreted=lambda w, b: [w.view(torch.int32)[1], torch.view_as_complex(b.view(3, 2))],
        conjugated=lambda w, b: [torch.complex(w, w.grad).conj() * 2, (w * 1j).conj().imag],
        copied=lambda w, b: [copy.deepcopy(w), w.t().contiguous(), w.to("cpu", torch.float16)],
    ):
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode():
                found = [as_plain(read(m[0].weight, m[0].bias)) for m in pair.models]
            if isinstance(found[0], list) and isinstance(found[0][-1], str):
                assert found[1].pop() == found[0].pop()
            torch.testing.assert_close(found[1], found[0])


def swaps_in_an_average(w, b):
    backup, average = w.data, w.data * 0.5
    w.data = average
    average.add_(1)  # which is now the parameter
    b.copy_(w.sum(0))
    w.data = backup


def through_a_file(w, b):
    file = io.BytesIO()
    torch.save([w, w[1]], file)
    saved, _ = torch.load(io.BytesIO(file.getvalue()))
    assert (saved.shape, isinstance(saved, nn.Parameter)) == (w.shape, True)
    w.zero_().add_(saved, alpha=2)


def through_an_older_view(w, b):
    row = w[2]
    w.mul_(2)
    row.add_(row)


def through_a_vector(w, b):
    nn.utils.vector_to_parameters(2 * nn.utils.parameters_to_vector([w, b]), [w, b])


def after_a_barrier(w, b):
    norm = w.norm()
    dist.barrier()
    w.div_(norm)


def with_a_plain_total(w, b):
    total = torch.zeros((), dtype=w.dtype, device=w.device)
    for parameter in (w, b):
        total += parameter.grad.square().sum()
    w.grad.div_(total.sqrt())


@pytest.mark.world_size(3)
def test_writing_gives_the_plain_result(twins):
    pair = twins(mlp, FSDP)
    for write in each(
        arithmetic=lambda w, b: w.copy_((1 - w) ** 2 / 3 + w.abs().sqrt() * w.grad),
        row=lambda w, b: w.data.__setitem__(0, 0),
        column=lambda w, b: w.data[:, 1].zero_(),
        mask=lambda w, b: w.__setitem__(w.abs() < 0.1, 0.25),
        transposed=lambda w, b: w.t()[1:3].mul_(b),
        diagonal=lambda w, b: w.fill_diagonal_(1),
        chunks=lambda w, b: [part.add_(i) for i, part in enumerate(w.grad.chunk(4))],
        product=lambda w, b: w.data.add_(w @ w, alpha=0.1),
        normalized=lambda w, b: w.copy_(nn.functional.normalize(w, dim=-1)),
        whole_operand=lambda w, b: w.mul_(torch.ones(6, 6, device=w.device).tril()),
        out=lambda w, b: torch.mm(w.grad, w.clone(), out=w),
        assigned=lambda w, b: setattr(b, "data", b.softmax(0)),
        assigned_gradient=lambda w, b: setattr(w, "grad", w.grad.t() @ w),
        clipped=lambda w, b: nn.utils.clip_grad_norm_([w, b], 0.01),
        clipped_one_by_one=lambda w, b: nn.utils.clip_grad_norm_([w, b], 0.01, 1, foreach=False),
        batched=lambda w, b: torch._foreach_lerp_([w, b], [w.grad * 2, w[0]], 0.1),
        **{
            case.__name__: case
            for case in (
                swaps_in_an_average,
                through_a_file,
                through_an_older_view,
                through_a_vector,
                after_a_barrier,
                with_a_plain_total,
            )
        },
    ):
        pair.both()
        with torch.no_grad():
            for model in pair.models:
                write(model[0].weight, model[0].bias)
        pair.both()
        pair.step()


@pytest.mark.parametrize("strategy", [ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD])
def test_weights_that_are_swapped_through_data_come_back(twins, strategy):
    pair = twins(mlp, lambda model: FSDP(model, sharding_strategy=strategy))
    x, _ = pair.batches()
    outputs = []
    for model in pair.models:
        backup = [parameter.data for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.5
        outputs.append(model(x).detach())
        for parameter, data in zip(model.parameters(), backup, strict=True):
            parameter.data = data
    torch.testing.assert_close(*outputs)
    pair.train()


def test_initialisers_give_what_one_process_draws_from_the_first_ranks_seed(with_comms, twins):
    pair = twins(mlp, FSDP)
    for name in ["normal_", "trunc_normal_", "xavier_uniform_", "kaiming_normal_", "orthogonal_"]:
        print(name)
        for model, seed in zip(pair.models, [0, with_comms.rank], strict=True):
            torch.manual_seed(seed)
            for layer in (model[0], model[2]):
                getattr(nn.init, name)(layer.weight)
        pair.assert_same_state()
    for model in pair.models:
        nn.init.eye_(model[0].weight)
        nn.init.constant_(model[0].bias, 0.5)
    pair.assert_same_state()


def test_a_result_that_depends_on_this_ranks_data_is_this_ranks(with_comms):
    model = FSDP(nn.ParameterList([torch.tensor(2.0), torch.ones(3, 2)])).requires_grad_(False)
    own = with_comms.rank + 1
    assert (model[0] * torch.tensor(float(own))).item() == 2 * own
    assert (model[1] * torch.full((3, 2), own)).sum().item() == 6 * own


def test_elementwise_work_sends_nothing_and_a_total_sends_one_number(twins):
    pair = twins(mlp, FSDP)
    pair.both()
    parameters = list(pair.wrapped.parameters())
    with record_collectives() as calls, torch.no_grad():
        for p in parameters:
            p.data.view(-1).lerp_(torch.where(p.grad > 0, p, 0.0).flatten().float().double(), 0.1)
            p.masked_fill_(torch.zeros_like(p, dtype=torch.bool), 1).mul_(torch.tensor(0.9))
        torch._foreach_add_(parameters, torch._foreach_sign(parameters))
    assert calls == []
    with record_collectives() as calls:
        nn.utils.clip_grad_norm_(parameters, 0.1)
    assert [call.nbytes <= 8 * (len(parameters) + 1) for call in calls] == [True]


def summed_in_a_buffer(p):
    buffer = torch.zeros(2, dtype=p.dtype, device=p.device)
    buffer[0] = p.sum()
    return buffer


def packed_in_a_buffer(p):
    buffer = p.new_zeros(p.numel() + 1)
    buffer[1:] = p.flatten()
    return buffer.square().sum()


def test_a_sum_over_the_ranks_of_what_is_already_whole_is_refused(with_comms, twins):
    pair = twins(mlp, FSDP)
    pair.both()
    p = pair.wrapped[0].weight.grad
    for value in each(
        gradient=lambda: p,
        derived=lambda: p.flatten() * 2,
        total=lambda: p.square().sum(),
        python_sum=lambda: sum(q.grad.norm() ** 2 for q in pair.wrapped.parameters()).reshape(1),
        stacked=lambda: torch.stack([p.norm(), p.new_ones(())]).float(),
        concatenated=lambda: torch.cat([p.flatten(), p.flatten()]).abs().sum(),
        accumulated=lambda: p.new_zeros(1).add_(p.sum()),
        buffer=lambda: summed_in_a_buffer(p),
        packed=lambda: packed_in_a_buffer(p),
        weighted=lambda: (p.sum(0) * p.new_ones(6)).sum(),
    ):
        with pytest.raises(RuntimeError, match="local_shard"):
            dist.all_reduce(value())
    with pytest.raises(RuntimeError, match="local_shard"):
        dist.all_gather([p.new_empty(()), p.new_empty(())], p.sum())
    dist.all_reduce(p.max(), dist.ReduceOp.MAX)
    dist.all_reduce(p.max().as_subclass(torch.Tensor))
    own = local_shard(p).square().sum()
    dist.all_reduce(own)
    torch.testing.assert_close(own, pair.plain[0].weight.grad.square().sum())


def test_a_total_prints_and_saves_as_a_plain_tensor(with_comms):
    total = FSDP(nn.ParameterList([torch.ones(4, 2)]))[0].detach().sum()
    file = io.BytesIO()
    torch.save(copy.deepcopy(total), file)
    assert (f"{total:.1f}", repr(total.cpu())) == ("8.0", "tensor(8.)")
    assert type(torch.load(io.BytesIO(file.getvalue()))) is torch.Tensor


def test_local_shard_shares_this_ranks_memory(with_comms):
    model = FSDP(nn.Linear(4, 2, bias=False))
    local_shard(model.weight).fill_(with_comms.rank)
    assert model.weight.tolist() == [[0] * 4, [1] * 4]
    plain = torch.zeros(2, 2, requires_grad=True)
    local_shard(plain)[3] = 1
    assert plain.tolist() == [[0, 0], [0, 1]]
    for derived in (model.weight[0], model.weight.t(), model.weight.sum(0)):
        with pytest.raises(ValueError, match=r"Call local_shard\(\) on the parameter"):
            local_shard(derived)
    with pytest.raises(TypeError, match="takes a tensor, not NoneType"):
        local_shard(model.weight.grad)


def test_what_cannot_work_names_the_way_out_and_changes_nothing(twins):
    pair = twins(mlp, FSDP)
    weight = pair.wrapped[0].weight
    for misuse in each(
        address=weight.data_ptr,
        address_of_storage=weight.untyped_storage().data_ptr,
        data_of_a_plain_tensor=lambda: setattr(weight.new_empty(6, 6), "data", weight.data.clone()),
        dlpack=lambda: torch.from_dlpack(weight.detach()),
        reshaped_in_place=lambda: weight.data.t_(),
        resized=lambda: weight.data.resize_(3),
        other_shape=lambda: setattr(weight, "data", weight.data[:3]),
        other_dtype=lambda: setattr(weight, "data", weight.data.half()),
    ):
        with pytest.raises(RuntimeError, match=r"'0\.weight'.*summon_full_params"):
            misuse()
    with pytest.raises(ValueError, match="read-only"):
        weight.detach().cpu().numpy()[0] = 1
    with pytest.raises(IndexError, match="out of bounds for dimension 0 with size 6"):
        weight[6]
    pair.train()


def kept_after_summon(model):
    with FSDP.summon_full_params(model):
        return model[0].weight


def assigned_to_data(model):
    model[0].weight.data = value = full_state_dict(model)["0.weight"]
    return value


def test_a_write_to_a_copy_that_stands_for_an_alias_is_not_lost(twins, tmp_path):
    pair = twins(mlp, FSDP)
    model, (x, _) = pair.wrapped, pair.batches()
    for take in (lambda m: m.state_dict()["0.weight"], kept_after_summon, assigned_to_data):
        take(model).detach()[0].zero_()
        with pytest.raises(RuntimeError, match=r"a copy of '0\.weight' was changed in place"):
            model(x)
    model.state_dict()["2.bias"].zero_()
    with pytest.raises(RuntimeError, match=r"a copy of '2\.bias'"):
        save_checkpoint(tmp_path, model)
    with pytest.raises(RuntimeError, match=r"optimizer holds a copy of '0\.weight'"):
        torch.optim.SGD([kept_after_summon(model)]).step()

    full_state_dict(model)["0.weight"].zero_()
    for one in pair.models:
        state = one.state_dict()
        state["0.bias"].mul_(2)
        one.load_state_dict(state)
    pair.train()


def test_a_write_to_a_copy_that_torch_does_not_count_is_not_lost(twins):
    pair = twins(mlp, FSDP)
    model, (x, _) = pair.wrapped, pair.batches()
    changed = functools.partial(pytest.raises, RuntimeError, match=r"a copy of '0\.weight' was")
    for take in (lambda m: m.state_dict()["0.weight"], kept_after_summon):
        take(model).data.neg_()  # and nothing refers to it any more
        with changed():
            model.state_dict()
    value = assigned_to_data(model)
    model(x)
    value.data[0] = 0
    del value
    with changed():
        model.state_dict()
    if x.is_cpu:
        kept = model.state_dict()
        kept["0.weight"].numpy()[0] = 0
        with changed():
            model(x)

    full_state_dict(model)["0.weight"].data.zero_()
    for one in pair.models:
        state = one.state_dict()
        state["0.bias"].data.mul_(2)
        one.load_state_dict(state)
    pair.train()


def test_a_write_to_a_copy_of_a_gradient_is_not_lost(twins):
    pair = twins(mlp, FSDP)
    for is_summoned in (True, False):
        pair.both()
        with FSDP.summon_full_params(pair.wrapped, with_grads=True):
            kept = pair.wrapped[0].weight.grad
        if not is_summoned:
            pair.wrapped[0].weight.grad = kept = kept.clone()
            pair.both()
        kept.zero_()
        with pytest.raises(RuntimeError, match=r"a copy of '0\.weight\.grad' was changed"):
            pair.optimizers[1].step()
        for model in pair.models:
            model.zero_grad()
    pair.train()

    pair = twins(mlp, functools.partial(FSDP, sharding_strategy=ShardingStrategy.NO_SHARD))
    pair.both()
    for model in pair.models:
        with FSDP.summon_full_params(model, with_grads=True):
            kept = model[0].weight.grad.add_(1)
        kept.mul_(2)
    pair.step()


def test_a_fill_with_a_sharded_value(with_comms):
    scale = FSDP(nn.ParameterList([torch.tensor(2.0)])).requires_grad_(False)[0]
    assert scale.masked_fill_(scale > 0, scale * 2).item() == 4
    assert scale.fill_(scale + 1).item() == 5


@pytest.mark.parametrize("strategy", [ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD])
def test_summoned_parameters_stand_for_the_real_ones(twins, strategy):
    pair = twins(mlp, lambda model: FSDP(model, sharding_strategy=strategy))
    pair.both()
    for model, optimizer in zip(pair.models, pair.optimizers, strict=True):
        earlier = model[0].weight
        with FSDP.summon_full_params(model), torch.inference_mode():
            model[0].weight.add_(1).grad.mul_(2)
            model[0].bias.grad = None
            model[2].bias.requires_grad_(False).note = "frozen"
            if model is pair.plain or strategy is ShardingStrategy.NO_SHARD:
                assert torch.equal(earlier, model[0].weight)
                continue
            for use in (earlier.norm, earlier.zero_, earlier.tolist, optimizer.step):
                with pytest.raises(RuntimeError, match=r"reference to '0\.weight'.*taken before"):
                    use()
    assert (pair.wrapped[2].bias.requires_grad, pair.wrapped[2].bias.note) == (False, "frozen")
    pair.step()


def test_another_ranks_saved_shard_is_refused(with_comms, tmp_path):
    weight = FSDP(nn.Linear(4, 4, bias=False)).weight
    torch.save(weight.detach(), tmp_path / str(with_comms.rank))
    dist.barrier()
    other = torch.load(tmp_path / str(1 - with_comms.rank))
    for use in (other.norm, lambda: weight.data.copy_(other)):
        with pytest.raises(RuntimeError, match=r"pickled with only shard.*save_checkpoint"):
            use()


def test_torchs_checkpoints_save_the_whole_tensor(with_comms, tmp_path):
    model = FSDP(nn.Linear(5, 3))
    before, state = full_state_dict(model), dict(model.named_parameters())
    dcp.save(state, checkpoint_id=tmp_path)
    whole = {name: torch.zeros_like(value) for name, value in before.items()}
    nn.init.zeros_(model.weight)
    for target in (whole, state):
        dcp.load(target, checkpoint_id=tmp_path)
    torch.testing.assert_close([whole, full_state_dict(model)], [before, before])


def partly_frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def test_an_average_of_two_wrappings(with_comms):
    for frozen_alike in (True, False):
        teacher = FSDP(partly_frozen() if frozen_alike else mlp()).requires_grad_(False)
        student = FSDP(partly_frozen())
        before, target = full_state_dict(teacher), full_state_dict(student)
        with record_collectives() as calls, torch.no_grad():
            for average, current in zip(teacher.parameters(), student.parameters(), strict=True):
                average.data.mul_(0.5).add_(current.data, alpha=0.5)
            torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.5)
        assert (calls == []) == frozen_alike
        expected = {key: value.lerp(target[key], 0.75) for key, value in before.items()}
        torch.testing.assert_close(full_state_dict(teacher), expected)


@pytest.mark.cpu_suffices
def test_compiled_code(twins):
    def average(averages, parameters):
        torch._foreach_lerp_(averages, parameters, 0.5)
        for one in averages:
            one.data.mul_(one.ndim)

    def normalize(p):
        p.div_(p.norm())[0] = 0
        p.data = p.data * 2

    pair = twins(lambda: nn.Linear(6, 6), FSDP)
    pair.optimizers[1].step = torch.compile(pair.optimizers[1].step, backend="aot_eager")
    pair.train()
    with torch.no_grad():
        for model in pair.models:
            parameters = list(model.parameters())
            others = [parameter.sin() for parameter in parameters]
            compile_ = torch.compile if model is pair.wrapped else lambda f, **_: f
            compile_(average, backend="aot_eager")(parameters, others)
            compile_(normalize, backend="aot_eager")(model.weight)
    pair.assert_same_state()

    pair.both()
    pair.optimizers[1].param_groups[0]["lr"] += 0.01 * dist.get_rank()
    pair.optimizers[1].step()
    with pytest.raises(RuntimeError, match="different numbers"):
        full_state_dict(pair.wrapped)
