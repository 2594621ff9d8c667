"""Each rule's values and gradients equal one process's, over seeded shapes and layouts."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fsdp_lite import Partial, ProcessMesh, Replicate, Shard, shard_tensor
from fsdp_lite._sharding.layout import make_layout
from fsdp_lite.spmd import Program, TensorSpec
from fsdp_lite.spmd._capture import capture
from fsdp_lite.spmd._planner import plan_graph
from pytest_distgpu import run

SHAPES_PER_CASE = 2
LAYOUTS = 3  # per draw of shapes
SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8]
MESHES = [[0, 1, 2, 3], [2, 0, 3], [[0, 1], [2, 3]], [[3, 1], [2, 0]]]

attend = F.scaled_dot_product_attention


def in_place(x, y):
    z = (x * y).add_(1)
    z[:, :1] = 2
    z.t().mul_(3)
    return z


def masked(x, y):
    return torch.where(x > y, x, y * 2).masked_fill(y > 0.5, 1.5).clamp(-1, 1)


def with_constants(x):
    return x * torch.tensor(2.0) + x.new_ones(x.shape) + torch.full(x.shape, 3) + x.new_zeros(1)


# A case is the shapes of its inputs, a letter per dim, and a function of them. An upper-case dim
# is never empty. "ab<V" is a tensor of indices below V.
CASES = {
    "elementwise": [
        ("ab,ab", lambda x, y: x + y - 2 * y),
        ("abc,bc", lambda x, y: x * y),
        ("a1c,b1", lambda x, y: x.sub(y, alpha=2)),
        ("ab,", lambda x, y: x / (y * y + 1) + y),
        ("ab,ab", lambda x, y: -(x + 1) * (2 - y) / 4),
        ("ab,b", masked),
        ("ab", lambda x: F.gelu(x) + F.silu(x).tanh() + F.leaky_relu(x) + F.elu(x).sigmoid()),
        ("ab", lambda x: x * x + x * x.long() + x.div(2, rounding_mode="floor").detach()),
        ("ab", with_constants),
        ("ab,ab", in_place),
    ],
    "products": [
        ("ab,bc", torch.matmul),
        ("abc,acd", torch.matmul),
        ("abc,cd", torch.matmul),
        ("a1bc,dce", torch.matmul),
        ("ab,b,a", lambda x, y, z: (x @ y) @ z + (z @ x) @ y),
        ("ab,cb,c", F.linear),
        ("abc,dc,d", F.linear),
        ("a1,ab,bc", lambda z, x, y: torch.addmm(z, x, y, beta=2, alpha=3)),
        ("d,abc,acd", torch.baddbmm),
        ("a,ab,b", torch.addmv),
        (",22,2", torch.addmv),  # some ranks get an empty matrix
    ],
    "reductions": [
        ("ab", torch.sum),
        ("abc", lambda x: x.sum((0, -1))),
        ("abc", lambda x: x.sum(1, keepdim=True)),
        ("AB", torch.mean),
        ("aB", lambda x: x.mean(-1)),
        ("AbC", lambda x: x.mean((0, 2), keepdim=True)),
        ("", lambda x: x.sum(0) + x.mean(-1)),
        ("aB", lambda x: x.amax(1) + x.max(1).values + x.logsumexp(1) + x.norm(dim=1)),
        ("AB,AB", F.mse_loss),
    ],
    "joining": [
        ("ab,ab", lambda x, y: torch.stack([x, y, x], 1)),
        ("ab,ab", lambda x, y: torch.stack([x, y], -1)),
        ("ab,cb", lambda x, y: torch.cat([x, y])),
        ("ab,ac,0", lambda x, y, z: torch.cat([x, z, y], -1)),
        ("ab", lambda x: x.split(2, 1)[-1]),
        ("Ab", lambda x: torch.cat(x.split([1, len(x) - 1])[::-1])),
        ("aBc", lambda x: x.select(1, -1)),
        ("aB", lambda x: sum(piece * (i + 1) for i, piece in enumerate(x.unbind(1)))),
        ("abc", lambda x: x[:, 1::2, 0:99]),
        ("aV,ab<V", lambda x, i: x.gather(1, i)),
    ],
    "views": [
        ("abc", lambda x: x.transpose(0, -1)),
        ("abc", lambda x: x.permute(2, 0, 1).contiguous()),
        ("abc", lambda x: x.flatten(0, 1)),
        ("abc", lambda x: x.flatten(1)),
        ("ab", lambda x: x.t().reshape(x.shape)),
        ("ab4", lambda x: x.view(len(x), 2, x.size(1), 2)),
        ("8b", lambda x: x.view(4, 2, 1, x.size(1)).flatten(1)),
        ("a1b", lambda x: x.squeeze().unsqueeze(-1)),
        ("a1b", lambda x: x.squeeze(0).expand(2, -1, -1, -1) if len(x) != 1 else x.squeeze(1)),
        ("abc", torch.tril),
    ],
    "attention": [
        ("ABCD,ABED,ABED,CE", lambda q, k, v, mask: attend(q, k, v, mask.detach())),
        ("A8CD,A4CD,A4CD", lambda *qkv: attend(*qkv, is_causal=True, enable_gqa=True)),
        ("ABCD,A1ED,A1ED,1B1E", lambda *x: attend(*x[:3], x[3].detach(), enable_gqa=True)),
    ],
    # A split of any dim but the first is a strided one after the merge.
    "merged": [
        ("abc,abc", lambda x, y: (x.flatten() * y.flatten()).view(x.shape)),
        ("ABc,AB", lambda x, y: x.flatten(0, 1).sin().t() @ y.flatten()),
        ("ABC", lambda x: x.flatten(1).cos().mean(1)),
        ("46,64", lambda x, y: (x.flatten() + y.flatten()).view(2, 3, 4)),
        ("ab,ab", lambda x, y: torch.stack([x.flatten(), y.t().flatten()])[1:].softmax(0)),
        ("abcd,abde", torch.matmul),
    ],
    "layers": [
        ("abc", lambda x: x.softmax(1)),
        ("ab", lambda x: x.log_softmax(-1)),
        ("abC,C,C", lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
        ("aBC", lambda x: F.layer_norm(x, x.shape[1:])),
        ("aB,B", lambda x, b: F.layer_norm(x, b.shape, None, b)),
        ("ab<V,Vd", F.embedding),
        ("a<V,Vd", lambda i, w: F.embedding(i, w, padding_idx=-1)),
        ("ab<V,Vd", lambda i, w: F.embedding(i, w, scale_grad_by_freq=True)),
        ("AV,A<V", F.cross_entropy),
        ("aV,a<V", lambda x, i: F.cross_entropy(x, i, reduction="none", ignore_index=0)),
        ("aBCD,aBED,aBEF", attend),
    ],
}


def draw_inputs(terms, rng):
    sizes = {digit: int(digit) for digit in "0123456789"}
    for letter in sorted(set(filter(str.isalpha, terms))):
        sizes[letter] = rng.choice(SIZES[letter.isupper() :])
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    for term in terms.split(","):
        dims, _, limit = term.partition("<")
        shape = [sizes[letter] for letter in dims]
        if limit:
            yield torch.randint(sizes[limit], shape, generator=generator)
        else:
            yield torch.randn(shape, generator=generator, dtype=torch.float64)


def draw_placements(mesh, ndim, rng):
    return rng.choices([Replicate(), Partial(), *map(Shard, [*range(ndim)] * 2)], k=mesh.ndim)


def spread(whole, mesh, placements, rank):
    """Like shard_tensor, but every term of a sum is nonzero, so a nonlinear op on one shows."""
    tensor = shard_tensor(whole, mesh, placements, src_rank=None)
    for shard in tensor.local_shards():
        where = (torch.tensor(mesh.ranks).view(mesh.shape) == rank).nonzero()[0]
        for placement, count, index in zip(placements, mesh.shape, where, strict=True):
            if placement == Partial():
                shard.tensor.add_(1 if index else 1 - count)
    return tensor


def trials(terms, function, rng, layouts):
    """Programs for one draw of shapes, each with its inputs and one process's answers."""
    inputs = {f"x{i}": x for i, x in enumerate(draw_inputs(terms, rng))}
    # Weighting the output makes its gradient differ from element to element.
    shape = function(*inputs.values()).shape
    inputs["weight"] = torch.arange(math.prod(shape)).double().cos().view(shape)
    leaves = {k: x.requires_grad_() for k, x in inputs.items() if x.is_floating_point()}

    def weighted(weight, **operands):
        return function(*operands.values()) * weight

    output = weighted(**inputs)
    grads = torch.autograd.grad(output.sum(), list(leaves.values()), materialize_grads=True)
    expected = {"output": output.detach(), **dict(zip(leaves, grads, strict=True))}
    # The two halves of trace(), since the slow one does not depend on layouts.
    graph = capture(
        weighted,
        {k: TensorSpec(x.shape, None, k in leaves, dtype=x.dtype) for k, x in inputs.items()},
    )
    for _ in range(layouts):
        mesh = ProcessMesh(rng.choice(MESHES))
        placed = {
            name: make_layout(mesh, draw_placements(mesh, x.ndim, rng), tuple(x.shape))
            for name, x in inputs.items()
        }
        program = Program(plan_graph(graph, mesh, placed), mesh)
        assert all(op.has_rule for op in program.ops), program
        yield program, inputs, expected


def check(comms, all_trials):
    for program, inputs, expected in all_trials:
        output, grads = program.run(
            **{
                name: spread(x.to(comms.device), program.mesh, value.placements, comms.rank)
                for (name, x), value in zip(inputs.items(), program.inputs.values(), strict=True)
            }
        )
        found = {"output": output, **grads}
        assert found.keys() == expected.keys()
        for name, tensor in found.items():
            assert tensor.shape == expected[name].shape
            for shard in tensor.local_shards():
                index = tuple(
                    slice(o, o + n) for o, n in zip(shard.offsets, shard.sizes, strict=True)
                )
                try:
                    assert_close(shard.tensor.cpu(), expected[name][index])
                except AssertionError as error:
                    raise AssertionError(f"{name} differs in {program}") from error


@pytest.mark.parametrize("family", CASES)
def test_values_and_gradients_equal_one_process(family):
    all_trials = [
        trial
        for index, (terms, function) in enumerate(CASES[family])
        for seed in range(SHAPES_PER_CASE)
        for trial in trials(terms, function, random.Random(f"{family} {index} {seed}"), LAYOUTS)
    ]
    run(check, world_size=4, args=(all_trials,))
