"""Outside forward, an operation on a shard gives the plain result, or says that it may not."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from fsdp_lite import FSDP, full_state_dict
from fsdp_lite._training.operations import Kind, classify


def mlp():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))


def each(**named):
    """One launch for all the cases, which names the one that fails."""
    for name, case in named.items():
        print("case:", name)
        yield case


def test_a_flat_shard_reports_the_dimensions_of_its_parameter(with_comms):
    plain = nn.ParameterList(torch.ones(shape) for shape in [(), (3,), (3, 2), (1, 2, 3, 2)])
    shards = list(FSDP(copy.deepcopy(plain)).parameters())
    assert [(p.ndim, p.dim(), p.data.ndim) for p in shards] == [(n, n, n) for n in (0, 1, 2, 4)]
    assert [len(p.shape) for p in shards] == [0, 1, 2, 4]
    with torch.device("cpu"):  # torch's code then stands between the caller and the shard
        assert shards[2].ndim == 2
    for shard in shards:
        count = shard.numel()
        assert shard.shape == torch.zeros(shard.shape).shape == (count,)
        assert (shard.shape.numel(), len([*shard]), [*reversed(shard.shape)]) == (
            count,
            count,
            [count],
        )
    assert all(isinstance(p, nn.Parameter) and isinstance(p.shape, torch.Size) for p in shards)


def test_compiled_code_reads_the_dimensions_of_the_parameter(with_comms):
    scaled = torch.compile(lambda p, x: x * p.ndim * len(p.shape), backend="eager")
    shards = FSDP(nn.Linear(6, 6)).parameters()
    assert [scaled(p, torch.ones(())).item() for p in shards] == [4, 1]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_average(with_comms, fullgraph, pytestconfig):
    if fullgraph and pytestconfig.getoption("--distgpu-simulate-gpus"):
        pytest.skip("simulated GPUs break the graph at a shard's .device; the CPU pass runs this")

    def update(averages, shards):
        torch._foreach_lerp_(averages, shards, 0.5)
        for average in averages:
            average.mul_(2)

    teacher, student = square_shard(), square_shard()
    expected = (teacher + student).tolist()
    torch.compile(update, backend="aot_eager", fullgraph=fullgraph)([teacher], [student])
    assert teacher.tolist() == pytest.approx(expected, abs=1e-6)


def test_weight_decay_by_dimensions(twins):
    def optimizer(model):
        matrices = [p for p in model.parameters() if p.ndim >= 2]
        vectors = [p for p in model.parameters() if len(p.shape) == 1]
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
        return torch.optim.AdamW(groups, lr=0.1, weight_decay=0.5)

    pair = twins(mlp, FSDP)
    pair.optimizers = [optimizer(model) for model in pair.models]
    pair.train()


def test_what_needs_the_whole_tensor_is_refused_and_changes_nothing(twins):
    pair = twins(mlp, FSDP)
    pair.both()
    for misuse in each(
        product=lambda w, b: w.data.add_(w @ w),
        product_of_copies=lambda w, b: w.add_(w.detach().float().clone() @ (2 * w).float()),
        product_of_two_parameters=lambda w, b: w @ b,
        transpose=lambda w, b: w.copy_(w.t()),
        linear=lambda w, b: nn.functional.linear(torch.ones(6), w),
        column=lambda w, b: w.data[:, 0].zero_(),
        norm_of_rows=lambda w, b: w.norm(dim=1),
        normalized_rows=lambda w, b: w.copy_(nn.functional.normalize(w, dim=-1)),
        softmax=lambda w, b: setattr(b, "data", b.softmax(0)),
        diagonal=lambda w, b: w.fill_diagonal_(1),
        whole_operand=lambda w, b: w.copy_(torch.ones(6, 6)),
        whole_target=lambda w, b: torch.ones(6, 6).copy_(w),
        broadcast_bias=lambda w, b: w.add_(b),
        reshape=lambda w, b: w.view(5, 7),
        fan_in=lambda w, b: w.shape[1],
        xavier=lambda w, b: nn.init.xavier_uniform_(w),
        orthogonal=lambda w, b: nn.init.orthogonal_(w),
        identity=lambda w, b: nn.init.eye_(w),
        own_norm=lambda w, b: w.div_(w.norm() + 1),
        own_mean=lambda w, b: w.grad.sub_(w.grad.mean()),
        flattened_norm=lambda w, b: w.div_(w.flatten().square().sum().sqrt()),
        batched_norm=lambda w, b: torch._foreach_div_([w], torch._foreach_norm([w])),
        through_a_view=lambda w, b: w.data.view(-1).div_(w.norm()),
        through_out=lambda w, b: torch.div(w, w.norm(), out=w),
        through_a_copy=lambda w, b: w.sub_(w.clone().div_(w.norm()).neg()),
        through_a_plain_buffer=lambda w, b: w.copy_(w.new_zeros(w.shape).add_(w / w.norm())),
        as_the_gradient=lambda w, b: setattr(w, "grad", w.grad / w.grad.square().sum()),
    ):
        with pytest.raises(RuntimeError, match=r"shard.*summon_full_params"), torch.no_grad():
            misuse(pair.wrapped[0].weight, pair.wrapped[0].bias)
    pair.step()


AMBIGUOUS = {
    "slice": lambda p: p[:2],
    "element": lambda p: p.data.__setitem__(0, 7),
    "iteration": lambda p: torch.stack(list(p)),
    "split": lambda p: p.split(4)[1],
    "squeeze": lambda p: p.squeeze(),
    "blocks": lambda p: p.view(-1, 2).amax(1),
    "topk": lambda p: p.abs().topk(2).indices,
    "sort": lambda p: p.copy_(p.sort().values),
    "nonzero": lambda p: p.nonzero(),
    "last_size": lambda p: torch.tensor(p.shape[-1]),
    "random_fill": nn.init.normal_,
    "transpose": lambda p: p.t(),
    "square_product": lambda p: p @ p,
    "projection": lambda p: torch.ones(3, p.numel()) @ p,
    "local_variance": lambda p: (p - p.mean()).square().sum(),
    "quantised": lambda p: p.copy_((p / p.abs().max() * 127).round()),
    "zero_on_overflow": lambda p: p.mul_(p.isfinite().all()),
}


def square_shard(**options):
    return FSDP(nn.Linear(6, 6, bias=False), **options).requires_grad_(False).weight


def test_an_ambiguous_use_acts_on_the_flat_shard_and_warns_once(with_comms, caplog):
    for use in each(**AMBIGUOUS):
        shard = square_shard()
        flat = torch.tensor(shard.tolist())
        caplog.clear()
        for _ in range(2):
            found = []
            for tensor in (shard, flat):
                torch.manual_seed(0)
                result = use(tensor)
                found.append((result if result is None else result.tolist(), tensor.tolist()))
            assert found[0] == found[1]
        [warning] = caplog.messages
        assert warning.startswith(f"{__file__}:")
        assert all(word in warning for word in ("'weight'", "summon_full_params", "strict_shards"))


def test_strict_shards_refuses_an_ambiguous_use_and_changes_nothing(with_comms):
    shard = square_shard(strict_shards=True)
    before = shard.tolist()
    for use in each(**AMBIGUOUS):
        with pytest.raises(RuntimeError, match=r"shard of 'weight'.*summon_full_params"):
            use(shard)
    assert shard.tolist() == before


def test_strict_shards_covers_the_wrappers_inside(with_comms):
    model = FSDP(nn.Sequential(FSDP(nn.Linear(6, 6))), strict_shards=True)
    with pytest.raises(RuntimeError, match=r"indexing sees only .* shard of '0\.weight'"):
        model[0].weight[0]


def test_an_error_on_a_shard_can_be_caught_as_torch_raises_it(with_comms):
    shard = square_shard()
    for use in each(index=lambda: shard[100], size=lambda: shard.shape[1]):
        with pytest.raises(IndexError, match="summon_full_params"):
            use()


def test_a_product_of_matrices_that_are_cut_alike_is_refused(with_comms):
    model = FSDP(nn.Sequential(*(FSDP(nn.Linear(6, 6, bias=False)) for _ in range(2))))
    with pytest.raises(RuntimeError, match=r"product with '1\.weight' needs the whole"):
        model[0].weight @ model[1].weight


def test_a_collective_that_would_mix_shards_is_refused(twins):
    pair = twins(mlp, FSDP)
    pair.both()
    with pytest.raises(RuntimeError, match=r"would mix different shards of '0\.weight'"):
        dist.all_reduce(pair.wrapped[0].weight.grad)


def total(value):
    """As a user sums over the ranks, if the value comes from shards."""
    if type(value) is not torch.Tensor:
        dist.all_reduce(value)
    return value


def total_by_messages(value):
    if type(value) is torch.Tensor:
        return value
    others = {rank: torch.empty_like(value) for rank in range(3) if rank != dist.get_rank()}
    kinds = [(dist.isend, value, rank) for rank in others]
    kinds += [(dist.irecv, other, rank) for rank, other in others.items()]
    for work in dist.batch_isend_irecv([dist.P2POp(*kind) for kind in kinds]):
        work.wait()
    return value + sum(others.values())


def through_a_vector(p):
    nn.utils.vector_to_parameters(2 * nn.utils.parameters_to_vector([p]), [p])


def through_a_file(p):
    file = io.BytesIO()
    torch.save(p, file)
    p.zero_().add_(torch.load(io.BytesIO(file.getvalue())), alpha=2)


@pytest.mark.world_size(3)
def test_what_is_right_on_shards_gives_the_plain_result(twins):
    pair = twins(mlp, functools.partial(FSDP, strict_shards=True))
    pair.both()
    for change in each(
        arithmetic=lambda p: p.copy_((1 - p) ** 2 / 3 + p.abs().sqrt() * p.grad),
        operators=lambda p: p.data.__imul__(torch.tensor(0.5)),
        clamp=lambda p: p.copy_(torch.max(p.clamp(max=0.3), p.grad)),
        mask=lambda p: p.__setitem__(p.abs() < 0.1, 0.25),
        everything=lambda p: p.__setitem__(slice(None), p.half().double()),
        where=lambda p: p.copy_(torch.where(p.grad > 0, p, torch.ones(p.shape, device=p.device))),
        batched=lambda p: torch._foreach_lerp_([p], torch._foreach_mul([p.grad], 2), 0.1),
        local_sum=lambda p: p.div_(total(p.square().sum()).sqrt()),
        sum_by_messages=lambda p: p.div_(total_by_messages(p.square().sum()).sqrt()),
        local_dot=lambda p: p.add_(total(p.flatten().dot(p.grad.flatten()))),
        one_dimension=lambda p: p.copy_(p.flatten().flip(0).flip(0).view_as(p)),
        soup=lambda p: p.copy_(torch.stack([p, copy.deepcopy(p) * 3]).mean(0)),
        template=lambda p: p.add_(torch.ones(3).to(p).sum() + p.new_ones(2, 2).sum()),
        vector=through_a_vector,
        file=through_a_file,
        aliases=lambda p: p.copy_(torch.special.expit(p.arcsinh()) + (3 * p).fix()),
        plain_mask=lambda p: p.__setitem__(torch.ones(p.shape).bool(), p.new_tensor(2.0)),
        parameter=lambda p: nn.Parameter(p).mul_(p.grad),
    ):
        with torch.no_grad():
            for parameter in (*pair.plain.parameters(), *pair.wrapped.parameters()):
                change(parameter)
        pair.assert_same_state()


def packed(p):
    buffer = torch.zeros(50)
    buffer[: p.numel()] = p
    return buffer


def test_spellings_that_ask_for_this_ranks_elements(with_comms):
    model = FSDP(nn.Linear(6, 5), strict_shards=True)
    for shard in model.requires_grad_(False).parameters():
        own = torch.tensor(shard.tolist())
        for read in each(
            matmul=lambda p: p @ (2 * p),
            inner=lambda p: p.inner(p),
            einsum=lambda p: torch.einsum("i,i", p, p),
            sum_of_a_dimension=lambda p: p.sum(-1),
            flattened=lambda p: p.flatten().sort().values[:2],
            hstack=lambda p: torch.hstack([p, p]),
            pad=lambda p: nn.functional.pad(p, (0, 50 - p.numel())),
            packed=packed,
            as_bytes=lambda p: p.view(torch.uint8),
            mask=lambda p: p[torch.arange(p.numel()) % 2 == 0],
            out=lambda p: torch.add(p, 1, out=torch.empty(0)),
        ):
            assert read(shard).tolist() == pytest.approx(read(own).tolist(), rel=1e-5)


def test_an_element_and_a_reused_buffer_carry_no_flaw(with_comms):
    shard = square_shard()
    flat, before = shard.flatten(), shard.tolist()
    flat[0] = flat[0].clone() * 2
    scratch = shard / shard.norm()
    shard.copy_(scratch.copy_(shard) + torch.zeros_like(shard / shard.norm()))
    assert shard.tolist() == [2 * before[0], *before[1:]]


def test_each_rank_saves_its_shards_with_torchs_checkpoints(with_comms, tmp_path):
    shard = square_shard()
    before, state = shard.tolist(), {f"rank{with_comms.rank}": shard.detach()}
    dcp.save(state, checkpoint_id=tmp_path)
    shard.zero_()
    dcp.load(state, checkpoint_id=tmp_path)
    assert shard.tolist() == before


def test_a_local_sum_reads_as_a_number(with_comms):
    model = FSDP(nn.ParameterList([torch.ones(4, 2)]))
    own = model[0].detach().sum()
    assert (f"{own:.1f}", own.item(), repr(own)) == ("4.0", 4, "tensor(4.)")


def test_another_ranks_saved_shard_is_refused(with_comms, tmp_path):
    weight = FSDP(nn.Linear(4, 4, bias=False)).weight
    torch.save(weight.detach(), tmp_path / str(with_comms.rank))
    dist.barrier()
    other = torch.load(tmp_path / str(1 - with_comms.rank))
    assert not torch.equal(weight, other)
    with pytest.raises(RuntimeError, match=r"saved shard of other elements.*save_checkpoint"):
        weight.data.copy_(other)


def partly_frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def test_an_average_of_wrappings_that_are_cut_differently(with_comms):
    teacher, student = FSDP(mlp().requires_grad_(False)), FSDP(partly_frozen())
    for average in each(
        one=lambda: teacher[0].weight.lerp_(student[0].weight, 0.1),
        batched=lambda: torch._foreach_lerp_([teacher[0].weight], [student[0].weight], 0.1),
    ):
        with pytest.raises(RuntimeError, match="wrap both alike and freeze afterwards"):
            average()


def test_an_average_of_wrappings_that_are_cut_alike(with_comms):
    teacher, student = FSDP(partly_frozen()).requires_grad_(False), FSDP(partly_frozen())
    before, target = full_state_dict(teacher), full_state_dict(student)
    for average, current in zip(teacher.parameters(), student.parameters(), strict=True):
        average.data.mul_(0.9).add_(current.data, alpha=0.1)
    expected = {key: value.lerp(target[key], 0.1) for key, value in before.items()}
    torch.testing.assert_close(full_state_dict(teacher), expected)


@pytest.mark.parametrize(
    ("func", "expected"),
    [
        (torch.Tensor.__rsub__, ("sub", Kind.ELEMENTWISE, False, False)),
        (torch.Tensor.__iand__, ("and", Kind.ELEMENTWISE, True, False)),
        (torch._foreach_addcmul_, ("addcmul", Kind.ELEMENTWISE, True, True)),
        (torch.Tensor.data.__set__, ("data", Kind.ELEMENTWISE, True, False)),
        (torch.Tensor.cumsum_, ("cumsum", Kind.OTHER, True, False)),
        (dist.all_reduce, ("all_reduce", Kind.EXCHANGE, False, False)),
    ],
    ids=["reflected", "in_place", "batched", "setter", "unknown", "collective"],
)
def test_spellings_of_an_operation(func, expected):
    assert classify(func) == expected
