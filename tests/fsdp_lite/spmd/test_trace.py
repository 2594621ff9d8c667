"""What trace infers and refuses, with no process group."""

import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fsdp_lite import Partial, ProcessMesh, Replicate, Shard
from fsdp_lite.spmd import Rule, TensorSpec, register_rule, trace

MESH = ProcessMesh([0, 1])
R, P = Replicate(), Partial()
ROWS = TensorSpec((4, 6), [Shard(0)], requires_grad=True)


def collectives(program):
    return [(collective.phase, collective.op) for collective in program.collectives]


def test_table():
    program = trace(lambda x: x.cumprod(1).sum(), MESH, x=TensorSpec((4, 6), [Shard(-1)]))
    assert not dist.is_initialized()
    assert str(program).splitlines() == [
        "Program on ProcessMesh([0, 1])",
        "phase    value  op           shape   layout         note",
        "input    x                   (4, 6)  [Shard(1)]",
        "forward  %0     reshard(x)   (4, 6)  [Replicate()]  all_gather over mesh dim 0",
        "forward  %1     cumprod(%0)  (4, 6)  [Replicate()]  no rule: inputs replicated",
        "forward  %2     sum(%1)      ()      [Replicate()]  result",
        "forward collectives: all_gather",
    ]
    assert str(pickle.loads(pickle.dumps(program))) == str(program)


def test_looking_things_up():
    program = trace(lambda x, y: x.split(3, 1)[0] * y, MESH, x=ROWS, y=TensorSpec((3,)))
    (split,) = program.find("split")
    assert program.find("aten.split.Tensor") == program.find(torch.ops.aten.split) == [split]
    assert program.find("spl") == []
    assert split.inputs == (program.inputs["x"],)
    assert [value.shape for value in split.outputs] == [(4, 3), (4, 3)]
    assert split.outputs[0].grad.dims_mapping == [0, -1]
    assert split.outputs[1].grad is None
    with pytest.raises(ValueError, match="2 outputs"):
        _ = split.output
    assert [op.phase for op in program.find("mul")] == ["forward", "backward"]
    assert program.grads == {"x": program.inputs["x"].grad}
    assert program.output.placements == (Shard(0),)


@pytest.mark.parametrize(
    ("function", "source", "expected"),
    [
        (lambda x: x.t(), Shard(0), Shard(1)),
        (lambda x: x.view(24), Shard(0), Shard(0)),
        (lambda x: x.view(1, 4, 2, 3), Shard(1), Shard(2)),
        (lambda x: x[1], Shard(1), Shard(0)),
        (lambda x: x.unbind(1)[2], Shard(0), Shard(0)),
        (lambda x: torch.cat([x, x], 1), Shard(0), Shard(0)),
        (lambda x: x.sum(0), Shard(1), Shard(0)),
        (lambda x: x.softmax(0), Shard(1), Shard(1)),
        (lambda x: F.layer_norm(x, (6,)), Shard(0), Shard(0)),
        (lambda x: F.embedding(torch.arange(3), x), Shard(1), Shard(1)),
        (lambda x: x * torch.ones(6) + 1, Shard(1), Shard(1)),
    ],
)
def test_a_split_passes_through_forward_and_backward(function, source, expected):
    program = trace(lambda x: function(x), MESH, x=TensorSpec((4, 6), [source], True))
    assert program.output.placements == program.output.grad.placements == (expected,)
    assert program.collectives == []


@pytest.mark.parametrize(
    ("shape", "dim", "merged"),
    [
        ((4, 6), 0, "Shard(0)"),
        ((4, 6), 1, "StridedShard(0, outer=4, length=2)"),
        ((4, 5), 1, "StridedShard(0, outer=4, length=5)"),
        ((3, 2), 0, "StridedShard(0, outer=1, length=3)"),
    ],
)
def test_a_split_survives_a_merge_of_dims(shape, dim, merged):
    x = TensorSpec(shape, [Shard(dim)], requires_grad=True)
    program = trace(lambda x: x.flatten().relu().view(shape), MESH, x=x)
    (relu,) = program.find("relu")
    assert repr(relu.output.placements[0]) == merged
    assert relu.output.dims_mapping == [0]
    assert program.output.placements == (Shard(dim),)
    assert program.collectives == []


def test_a_result_is_never_strided():
    program = trace(lambda x: x.flatten(), MESH, x=TensorSpec((4, 6), [Shard(1)]))
    assert program.output.placements == (Shard(0),)
    assert collectives(program) == [("forward", "all_to_all")]


def test_a_users_local_function_gets_no_strided_shard():
    op = torch.ops.aten.special_bessel_j0
    register_rule(op)(lambda x: Rule("a->a", local=lambda shards, x: op(x)))
    program = trace(lambda x: op(x.flatten()), MESH, x=TensorSpec((4, 6), [Shard(1)]))
    assert program.find(op)[0].inputs[0].placements == (Shard(0),)


@pytest.mark.parametrize(
    ("function", "summed"),
    [
        (lambda x, y: ((x * 2).relu(), (x * 3).relu()), [(64, 64)]),  # terms spread: sum first
        (lambda x, y: (x * 2 + x.t() + y).relu(), [(64, 64)]),  # they meet: sum last
        (lambda x, y: (x.sum(0).relu(), x.sum(1).relu()), [(64,), (64,)]),  # they shrink
    ],
)
def test_sums_are_done_where_that_is_cheapest(function, summed):
    term = TensorSpec((64, 64), [P])
    program = trace(function, MESH, x=term, y=term)
    rows = [row for row in str(program).splitlines() if "all_reduce over" in row]
    assert len(rows) == len(program.collectives) == len(summed)
    assert all(str(shape) in row for shape, row in zip(summed, rows, strict=True))


def test_a_reshape_that_cuts_chunks_apart_reshards():
    program = trace(lambda x: x.view(6), MESH, x=TensorSpec((3, 2), [Shard(0)]))
    assert collectives(program) == [("forward", "all_gather")]  # 4 + 2 elements is not 3 + 3


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (lambda x, y: x + x, True),
        (lambda x, y: x - y, True),
        (lambda x, y: x * y, True),
        (lambda x, y: x / y, True),
        (lambda x, y: x @ y, True),
        (lambda x, y: x.sum(0), True),
        (lambda x, y: x.double(), True),
        (lambda x, y: x + 1, False),
        (lambda x, y: y / x, False),
        (lambda x, y: x.relu(), False),
        (lambda x, y: x.softmax(0), False),
        (lambda x, y: x.half(), False),
        (lambda x, y: x.long(), False),
        (lambda x, y: x.expand(9, 4, 4), False),  # linear, but the sum is cheaper now than later
    ],
)
def test_partial_passes_only_through_linear_ops(function, passes):
    program = trace(function, MESH, x=TensorSpec((4, 4), [P]), y=TensorSpec((4, 4)))
    assert program.ops[0].output.placements == ((P,) if passes else (R,))
    assert collectives(program) == [("forward", "all_reduce")]


def test_data_parallel_layouts_reduce_only_the_loss_and_the_gradient():
    program = trace(
        lambda x, w: F.linear(x, w).square().mean(),
        MESH,
        x=TensorSpec((8, 6), [Shard(0)]),
        w=TensorSpec((5, 6), requires_grad=True),
    )
    assert collectives(program) == [("forward", "all_reduce"), ("backward", "all_reduce")]


def test_tracing_ignores_the_grad_mode():
    for mode in [torch.no_grad, torch.inference_mode]:
        with mode():
            assert trace(lambda x: x.sum(), MESH, x=ROWS).grads["x"].dims_mapping == [0, -1]


def test_tracing_leaves_the_generator_alone():
    state = torch.get_rng_state()
    trace(lambda x: F.dropout(x), MESH, x=ROWS)
    assert torch.equal(torch.get_rng_state(), state)


def test_only_inputs_whose_spec_asks_get_a_gradient():
    program = trace(
        lambda x, y: x * y.detach().requires_grad_(), MESH, x=ROWS, y=TensorSpec((4, 6))
    )
    assert list(program.grads) == ["x"]


OUTSIDE = torch.zeros(4, 6)


def seeded(x):
    torch.manual_seed(0)
    return F.dropout(x)


def swaps_data(x):
    y = x * 2
    y.data = x * 3
    return y


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, ValueError, r"control flow.*test_trace.py:\d+"),
        (lambda x: x * x.max().item(), ValueError, "data-dependent control flow"),
        (lambda x: x * sum(x[0].tolist()), ValueError, "data-dependent control flow"),
        (lambda x: x * torch.equal(x, -x), ValueError, "data-dependent control flow"),
        (lambda x: x[x > 0], ValueError, r"data-dependent shape.*test_trace.py:\d+"),
        (lambda x: x.detach()[0].add_(1), ValueError, "changes its input 'x' in place"),
        (lambda x: OUTSIDE.add_(x), ValueError, "changes a tensor from outside"),
        (lambda x: OUTSIDE[0].add_(x[0]), ValueError, "changes a tensor from outside"),
        (lambda x: F.batch_norm(x, *OUTSIDE[:2], training=True), ValueError, "from outside"),
        (swaps_data, ValueError, "assignment to .data"),
        (seeded, ValueError, "seeds or rewinds"),
        (lambda x: checkpoint(F.dropout, x, use_reentrant=False), ValueError, "seeds or rewinds"),
        (lambda x: x * torch.rand(6, generator=torch.Generator()), ValueError, "generator="),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), ValueError, "torch.where"),
        (lambda x: None, TypeError, "must return a tensor.*NoneType"),
        (lambda x: (x, {x}), TypeError, "must return a tensor.*set"),
        (lambda x: (x + 1, x * 2), ValueError, "2 tensors that require gradients"),
        (lambda x: x.argmax(), ValueError, "no result .* depends on"),
        (lambda x: x[1:].as_strided((2,), (1,), 0), ValueError, "as_strided"),
        (lambda x: F.embedding(torch.arange(2), x, sparse=True), ValueError, "sparse"),
        (lambda y: y, TypeError, "'x'"),
    ],
)
def test_functions_that_cannot_be_traced(function, error, message):
    with pytest.raises(error, match=message):
        trace(function, MESH, x=ROWS)
    assert not OUTSIDE.any()
    assert type(torch.ones(1)) is torch.Tensor  # tracing has ended


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TensorSpec((4,), [Shard(1)]), IndexError, "dim 1 is out of range"),
        (lambda: TensorSpec((4,), Shard(0)), TypeError, "must be a list"),
        (lambda: TensorSpec((4, -1)), ValueError, "negative"),
        (lambda: TensorSpec((4,), None, torch.int64), TypeError, "True or False"),
        (lambda: TensorSpec((4,), dtype="float32"), TypeError, "torch.dtype"),
        (lambda: TensorSpec((4,), None, True, dtype=torch.int64), TypeError, "no gradient"),
        (lambda: trace(abs, [0, 1], x=ROWS), TypeError, "ProcessMesh"),
        (lambda: trace(MESH, abs, x=ROWS), TypeError, "function first"),
        (lambda: trace(abs, MESH, x=torch.ones(2)), TypeError, "'x' must be a TensorSpec"),
        (lambda: trace(abs, ProcessMesh([[0], [1]]), x=ROWS), ValueError, "'x'.*2-D"),
        (lambda: Rule("ab"), ValueError, "malformed equation 'ab'"),
        (lambda: Rule("a..->a"), ValueError, "malformed equation"),
        (lambda: Rule("abc," * 40), ValueError, "malformed equation"),
        (lambda: Rule("a->a", [0]), ValueError, "sets of positions"),
        (lambda: Rule("a->a", [(1,)]), ValueError, "sets of positions"),
        (lambda: register_rule(torch.cumsum), TypeError, r"torch\.ops"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
