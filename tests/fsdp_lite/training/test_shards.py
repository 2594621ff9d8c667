"""Outside forward, an operation on a shard gives the plain result or names the way out."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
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


def test_a_shard_has_the_dimensions_of_its_parameter(with_comms):
    plain = nn.ParameterList(torch.ones(shape) for shape in [(), (3,), (3, 2), (1, 2, 3, 2)])
    shards = list(FSDP(copy.deepcopy(plain)).parameters())
    assert [(p.ndim, p.dim(), p.data.ndim) for p in shards] == [(n, n, n) for n in (0, 1, 2, 4)]
    assert [len(p.shape) for p in shards[1:]] == [1, 2, 4]
    assert all(isinstance(p, nn.Parameter) and isinstance(p.shape, torch.Size) for p in shards)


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
        transpose=lambda w, b: w.T,
        linear=lambda w, b: nn.functional.linear(torch.ones(6), w),
        row=lambda w, b: w.data[0].zero_(),
        slice_of_a_bias=lambda w, b: b.data.__setitem__(slice(0, 2), 1),
        row_of_a_gradient=lambda w, b: w.grad.__setitem__(0, 0),
        norm_of_rows=lambda w, b: w.norm(dim=1),
        softmax=lambda w, b: b.softmax(0),
        diagonal=lambda w, b: w.fill_diagonal_(1),
        whole_operand=lambda w, b: w.copy_(torch.ones(6, 6)),
        whole_target=lambda w, b: torch.ones(6, 6).copy_(w),
        broadcast_bias=lambda w, b: w.add_(b),
        reshape=lambda w, b: w.view(4, 9),
        fan_in=lambda w, b: w.shape[1],
        xavier=lambda w, b: nn.init.xavier_uniform_(w),
        orthogonal=lambda w, b: nn.init.orthogonal_(w if w.numel() else w.T),
        random_fill=lambda w, b: nn.init.normal_(w),
        own_norm=lambda w, b: w.div_(w.norm() + 1),
        own_mean=lambda w, b: w.grad.sub_(w.grad.mean()),
        flattened_norm=lambda w, b: w.div_(w.flatten().square().sum().sqrt()),
        batched_norm=lambda w, b: torch._foreach_div_([w], torch._foreach_norm([w])),
    ):
        with pytest.raises(RuntimeError, match=r"shard.*summon_full_params"), torch.no_grad():
            misuse(pair.wrapped[0].weight, pair.wrapped[0].bias)
    pair.step()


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


def through_a_vector(p):
    nn.utils.vector_to_parameters(2 * nn.utils.parameters_to_vector([p]), [p])


def through_a_file(p):
    file = io.BytesIO()
    torch.save(p, file)
    p.zero_().add_(torch.load(io.BytesIO(file.getvalue())), alpha=2)


@pytest.mark.world_size(3)
def test_what_is_right_on_shards_gives_the_plain_result(twins):
    pair = twins(mlp, FSDP)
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
    for shard in FSDP(mlp()).requires_grad_(False).parameters():
        own = torch.tensor(shard.tolist())
        for read in each(
            matmul=lambda p: p @ (2 * p),
            inner=lambda p: p.inner(p),
            hstack=lambda p: torch.hstack([p, p]),
            pad=lambda p: nn.functional.pad(p, (0, 50 - p.numel())),
            packed=packed,
            as_bytes=lambda p: p.view(torch.uint8),
            mask=lambda p: p[torch.arange(p.numel()) % 2 == 0],
            out=lambda p: torch.add(p, 1, out=torch.empty(0)),
        ):
            assert read(shard).tolist() == pytest.approx(read(own).tolist(), rel=1e-5)


def test_a_local_sum_reads_as_a_number(with_comms):
    model = FSDP(nn.ParameterList([torch.ones(4, 2)]))
    own = model[0].detach().sum()
    assert (f"{own:.1f}", own.item(), repr(own)) == ("4.0", 4, "tensor(4.)")


def test_another_ranks_saved_shard_is_refused(with_comms, tmp_path):
    weight = FSDP(nn.Linear(4, 4, bias=False)).weight
    torch.save(weight.detach(), tmp_path / str(with_comms.rank))
    dist.barrier()
    with pytest.raises(RuntimeError, match=r"saved shard of other elements.*save_checkpoint"):
        weight.data.copy_(torch.load(tmp_path / str(1 - with_comms.rank)))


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
    ],
    ids=["reflected", "in_place", "batched", "setter", "unknown"],
)
def test_spellings_of_an_operation(func, expected):
    assert classify(func) == expected
