"""Running a program on ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fsdp_lite import Partial, ProcessMesh, Replicate, Shard, shard_tensor
from fsdp_lite.spmd import Rule, TensorSpec, register_rule, trace
from pytest_distgpu import record_collectives

MESH = ProcessMesh([0, 1])
R = Replicate()


def randoms(comms, **shapes):
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator).to(comms.device).requires_grad_()
        for name, shape in shapes.items()
    }


def trace_like(function, mesh, inputs, **placements):
    specs = {
        name: TensorSpec(x.shape, placements.get(name), x.requires_grad, dtype=x.dtype)
        for name, x in inputs.items()
    }
    return trace(function, mesh, **specs)


def assert_equals_one_process(result, function, inputs):
    output, grads = result
    expected = function(**inputs)
    assert_close(output.full_tensor(), expected, rtol=1e-4, atol=1e-5)
    leaves = {name: x for name, x in inputs.items() if x.requires_grad}
    assert grads.keys() == leaves.keys()
    if leaves:
        wanted = torch.autograd.grad(expected.sum(), list(leaves.values()), materialize_grads=True)
        assert_close([grads[name].full_tensor() for name in leaves], wanted, rtol=1e-4, atol=1e-5)


def test_the_first_run_refuses_whole_tensors_that_differ_by_rank(with_comms):
    inputs, outside = randoms(with_comms, x=(4, 2), y=(4, 2)), torch.full((2,), with_comms.rank)
    program = trace_like(lambda x, y: x * y, MESH, inputs, x=[Shard(0)])
    with pytest.raises(ValueError, match=r"different values for 'y'.*shard_tensor"):
        program.run(x=inputs["x"], y=inputs["y"] + with_comms.rank)
    program.run(**inputs)
    with pytest.raises(ValueError, match=r"a tensor of shape \(2,\) from outside"):
        trace_like(lambda x, y: x * y + outside, MESH, inputs).run(**inputs)


def test_stack_acceptance(with_comms):
    def loss(x0, x1, y):
        return (torch.stack([x0, x1]) - y).mean()

    x = TensorSpec((64, 36), [Shard(0)], requires_grad=True)
    program = trace(loss, ProcessMesh([0, 1]), x0=x, x1=x, y=TensorSpec((2, 64, 36)))
    (stack,) = program.find("stack")
    assert stack.output.dims_mapping == [-1, 0, -1]
    assert stack.output.grad.dims_mapping == [-1, 0, -1]
    assert program.grads["x0"].dims_mapping == [0, -1]
    assert program.grads["x1"].dims_mapping == [0, -1]

    inputs = randoms(with_comms, x0=(64, 36), x1=(64, 36), y=(2, 64, 36))
    inputs["y"].requires_grad_(False)
    result = program.run(**inputs)
    assert result[1]["x0"].local_shards()[0].sizes == (32, 36)
    assert_equals_one_process(result, loss, inputs)


def mlp(x, w1, b1, w2, b2):
    return F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)


def test_tensor_parallel_mlp_needs_one_all_reduce_in_forward(with_comms):
    inputs = randoms(with_comms, x=(3, 40, 4), w1=(7, 4), b1=(7,), w2=(4, 7), b2=(4,))
    split = {"w1": [Shard(0)], "b1": [Shard(0)], "w2": [Shard(1)]}
    # Backward adds one only if the gradient of x is wanted.
    for trained, phases in [
        (set(), ["forward"]),
        ({"w1", "b1", "w2", "b2"}, ["forward"]),
        (set(inputs), ["forward", "backward"]),
    ]:
        given = {name: x.detach().requires_grad_(name in trained) for name, x in inputs.items()}
        program = trace_like(mlp, MESH, given, **split)
        with record_collectives() as records:
            result = program.run(**given)
        assert [record.op for record in records] == ["all_reduce"] * len(phases)
        assert [collective.phase for collective in program.collectives] == phases
        assert_equals_one_process(result, mlp, given)


def block(tokens, table, qkv, out, norm):
    x = F.embedding(tokens, table)
    heads = F.linear(F.layer_norm(x, (8,), norm), qkv).view(4, 5, 2, 3, 4)
    q, k, v = heads.permute(3, 0, 2, 1, 4).unbind()
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + F.linear(mixed.transpose(1, 2).flatten(2), out)
    return F.cross_entropy(F.linear(x, table).flatten(0, 1), tokens.flatten())


@pytest.mark.world_size(4)
def test_transformer_block_with_data_and_tensor_parallelism(with_comms):
    inputs = randoms(with_comms, table=(11, 8), qkv=(24, 8), out=(8, 8), norm=(8,))
    inputs = {name: x.detach().double().requires_grad_() for name, x in inputs.items()}
    inputs["tokens"] = torch.arange(20, device=with_comms.device).view(4, 5) % 11
    program = trace_like(
        block,
        ProcessMesh([[0, 1], [2, 3]]),
        inputs,
        tokens=[Shard(0), R],
        table=[R, Shard(0)],
        qkv=[R, Shard(0)],
        out=[R, Shard(1)],
    )
    assert all(op.has_rule for op in program.ops)
    assert program.find("embedding")[0].output.placements == (Shard(0), Partial())
    assert program.find("unbind")[0].outputs[0].dims_mapping == [0, 1, -1, -1]
    assert_equals_one_process(program.run(**inputs), block, inputs)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


def test_ops_without_rules_and_other_ordinary_code(with_comms):
    scale = torch.arange(6.0)  # a constant is traced on the CPU

    def without_rules(x, w):
        return F.conv1d(x.sort(0).values.cumsum(1).flip(0), w[:, :, None])

    def unusual(x, w):
        with torch.no_grad():
            peak = x.abs().amax()
        spun = torch.view_as_complex(x.t().reshape(6, 2, 2).contiguous()).conj() * 1j
        strided = (x * 2).t().as_strided((3, 3), (2, 1))
        return (
            (Reverse.apply(x) * scale.to(x) / peak).sum() + spun.real.sum() + strided.square().sum()
        )

    inputs = randoms(with_comms, x=(4, 6), w=(3, 4))
    program = trace_like(without_rules, MESH, inputs, x=[Shard(0)], w=[Partial()])
    assert {"sort", "convolution"} <= {op.name for op in program.ops if not op.has_rule}
    assert_equals_one_process(program.run(**inputs), without_rules, inputs)
    program = trace_like(unusual, MESH, inputs, x=[Shard(1)])
    assert_equals_one_process(program.run(**inputs), unusual, inputs)


def test_checkpointed_recurrent_module(with_comms):
    lstm = torch.nn.LSTM(3, 2)

    def function(x, **weights):
        def layer(x):
            return torch.func.functional_call(lstm, weights, x)[0]

        return checkpoint(layer, x, use_reentrant=False)

    shapes = {name: weight.shape for name, weight in lstm.named_parameters()}
    inputs = randoms(with_comms, x=(2, 4, 3), **shapes)
    program = trace_like(function, MESH, inputs, x=[Shard(1)])
    assert_equals_one_process(program.run(**inputs), function, inputs)


def test_a_pending_conjugation_survives_a_move(with_comms):
    def function(x):
        return x.conj().t()[1].imag

    inputs = {"x": torch.complex(*randoms(with_comms, a=(3, 4), b=(3, 4)).values()).detach()}
    program = trace_like(function, MESH, inputs, x=[Shard(1)])
    assert_equals_one_process(program.run(**inputs), function, inputs)


def test_an_op_that_only_checks_still_raises(with_comms):
    program = trace(lambda x: torch.linalg.inv(x), MESH, x=TensorSpec((2, 2), [Shard(0)]))
    assert "_linalg_check_errors" in str(program)
    assert_close(program.run(x=torch.eye(2) * 2)[0].full_tensor(), torch.eye(2) / 2)
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        program.run(x=torch.ones(2, 2))


def test_random_ops_draw_once_for_all_ranks(with_comms):
    def noisy(x):
        return F.dropout(x, 0.5) + torch.rand_like(x)

    inputs = randoms(with_comms, x=(4, 6))
    program = trace_like(noisy, MESH, inputs, x=[Shard(0)])
    assert [collective.op for collective in program.collectives] == ["broadcast"] * 2
    torch.manual_seed(with_comms.rank)
    output, grads = program.run(**inputs)
    torch.manual_seed(0)
    if with_comms.device.type == "cpu":  # CUDA's fused dropout draws other numbers
        assert_equals_one_process((output, grads), noisy, inputs)
    assert grads["x"].full_tensor().unique().tolist() == [0, 2]


def test_results_keep_their_nesting_and_own_their_memory(with_comms):
    def function(x, y):
        return {"loss": (x + y).sum(), "more": [x.detach(), None, 3]}

    inputs = randoms(with_comms, x=(4, 2), y=(4, 2))
    program = trace_like(function, MESH, inputs, x=[Shard(0)], y=[Shard(0)])
    x = shard_tensor(inputs["x"], MESH, [Shard(0)])
    for _ in range(2):
        result, grads = program.run(x=x, y=inputs["y"])
        assert result["more"][1:] == [None, 3]
        assert_close(result["more"][0].full_tensor(), inputs["x"])
        result["more"][0].zero_()
        grads["x"].zero_()
        assert grads["y"].full_tensor().eq(1).all()


def test_training_updates_sharded_weights(with_comms):
    def loss(x, w):
        return (x @ w).square().mean()

    inputs = randoms(with_comms, x=(4, 3), w=(3, 5))
    program = trace_like(loss, MESH, inputs, w=[Shard(1)])
    x, plain = inputs.values()
    w = shard_tensor(plain, MESH, [Shard(1)])
    for _ in range(3):
        w -= 0.1 * program.run(x=x, w=w)[1]["w"]
        plain = plain - 0.1 * torch.autograd.grad(loss(x, plain), plain)[0]
    assert_close(w.full_tensor(), plain)


def test_a_users_rule(with_comms):
    def function(x):
        return x.cumsum(1) * x

    inputs = randoms(with_comms, x=(5, 3))
    assert trace_like(function, MESH, inputs, x=[Shard(0)]).collectives

    @register_rule(torch.ops.aten.cumsum)
    def cumsum(x, dim, **kwargs):
        return Rule("a_ -> a_", linear=[(0,)]) if dim == 1 else None

    register_rule(torch.ops.aten.flip.default)(lambda x, dims: "..._->..._")
    program = trace_like(function, MESH, inputs, x=[Shard(0)])
    assert not program.collectives
    assert_equals_one_process(program.run(**inputs), function, inputs)

    for wrong, message in [
        ("abc->abc", r"'abc' does not fit shape \(5, 3\)"),
        ("ab,ab->ab", "2 terms for 1 tensor arguments"),
        ("aa->aa", "repeats a letter"),
    ]:
        register_rule(torch.ops.aten.cumsum)(lambda x, dim, wrong=wrong: wrong)
        with pytest.raises(ValueError, match=f"aten.cumsum.* {message}"):
            trace_like(function, MESH, inputs, x=[Shard(0)])


def test_bad_input_raises_on_every_rank_before_any_collective(with_comms):
    specs = {"x": TensorSpec((4, 2), [Partial()]), "y": TensorSpec((4, 2), [Shard(0)])}
    program = trace(lambda x, y: x.relu() + y, MESH, **specs)
    too_wide = trace(lambda x, y: x.relu() + y, ProcessMesh([0, 2]), **specs)
    x = torch.ones(4, 2)
    columns = shard_tensor(x, MESH, [Shard(1)])
    with record_collectives() as records:
        with pytest.raises(ValueError, match="calls a collective"):
            trace(lambda x: torch.distributed.all_reduce(x + 1), MESH, x=specs["x"])
        for y, error, message in [
            (x[:2], ValueError, r"'y' has shape \(2, 2\), but its spec has \(4, 2\)"),
            (x.double(), TypeError, "'y' has dtype torch.float64"),
            (x.tolist(), TypeError, "'y' must be a tensor"),
            (columns, ValueError, r"'y' is placed as \[Shard\(1\)\].*reshard"),
            (x.to("meta"), ValueError, "one device"),
        ]:
            with pytest.raises(error, match=message):
                program.run(x=x, y=y)
        with pytest.raises(TypeError, match="'y' is missing, 'z' is unknown"):
            program.run(x=x, z=x)
        with pytest.raises(ValueError, match="rank 2, which is outside the world"):
            too_wide.run(x=x, y=x)
    assert not records


@pytest.mark.world_size(2, device="cpu")  # CUDA has no integer matrix products
def test_integer_products_with_an_empty_inner_shard(with_comms):
    def function(z, x, y):
        return (
            torch.baddbmm(z, x, y, beta=2.0)
            + torch.addmm(z, x[0], y[0], beta=1.0, alpha=3)
            + torch.addmv(z[0], x[1], y[1, :, 0], beta=2.0)[:, None]
        )

    numbers = torch.arange(1, 9, device=with_comms.device)
    inputs = {"z": numbers[4:], "x": numbers[:6].view(2, 3, 1), "y": numbers.view(2, 1, 4)}
    program = trace_like(function, MESH, inputs, x=[Shard(2)], y=[Shard(1)])
    assert program.find("baddbmm")[0].output.placements == (Partial(),)
    assert_equals_one_process(program.run(**inputs), function, inputs)


def test_an_index_outside_a_split_embedding_raises(with_comms):
    program = trace(
        lambda i, w: F.embedding(i, w),
        MESH,
        i=TensorSpec((1,), dtype=torch.int64),
        w=TensorSpec((6, 2), [Shard(0)]),
    )
    for index in [6, -1]:
        with pytest.raises(IndexError, match="out of range"):
            program.run(i=torch.tensor([index]), w=torch.ones(6, 2))
