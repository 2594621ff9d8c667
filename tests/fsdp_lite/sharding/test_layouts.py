"""Describing layouts, which needs no ranks."""

import itertools
import pickle

import numpy as np
import pytest
import torch

from fsdp_lite import ChunkShardingSpec, Partial, ProcessMesh, Replicate, Shard, shard_tensor
from fsdp_lite._sharding.layout import make_layout
from fsdp_lite._sharding.plan import plan

R, P = Replicate(), Partial()


@pytest.mark.parametrize(
    "ranks",
    [
        [[0, 1], [2, 3]],
        ((0, 1), (2, 3)),
        [range(2), range(2, 4)],
        torch.arange(4).view(2, 2),
        np.arange(4).reshape(2, 2),
        list(torch.arange(4).view(2, 2)),
    ],
)
def test_mesh_spellings(ranks):
    mesh = ProcessMesh(ranks)
    assert (mesh.shape, mesh.ranks, mesh.ndim) == ((2, 2), (0, 1, 2, 3), 2)
    assert repr(mesh) == "ProcessMesh([[0, 1], [2, 3]])"
    assert {mesh, pickle.loads(pickle.dumps(mesh))} == {ProcessMesh([[0, 1], [2, 3]])}


@pytest.mark.parametrize(
    ("ranks", "error", "message"),
    [
        (4, TypeError, "list of ranks"),
        ([], ValueError, "at least one rank"),
        ([[0, 1], [2]], ValueError, "equal lengths"),
        ([0, [1, 2]], ValueError, "equal lengths"),
        ([0, 1, 0], ValueError, "rank 0 twice"),
        ([0, -1], ValueError, "rank -1"),
        ([0, 1.5], TypeError, "integer, not 1.5"),
        (["0"], TypeError, "integer, not '0'"),
    ],
)
def test_bad_mesh(ranks, error, message):
    with pytest.raises(error, match=message):
        ProcessMesh(ranks)


def test_placement_spellings():
    spec = ChunkShardingSpec(0, [" Rank:1 / CPU\r\n", "rank: 0"])
    assert spec == ChunkShardingSpec(dim=0, placements=("rank:1/cpu", "rank:0/cpu"))
    assert repr(spec) == "ChunkShardingSpec(dim=0, placements=['rank:1/cpu', 'rank:0/cpu'])"


@pytest.mark.parametrize(
    "text", ["", "cpu", "0", "rank0/cpu", "rank:x/cpu", "rank:-1/cpu", "rank:0/", "rank:0/gpu:0"]
)
def test_malformed_placement(text):
    with pytest.raises(ValueError, match=f"malformed placement '{text}'"):
        ChunkShardingSpec(0, [text])


@pytest.mark.parametrize(
    ("dim", "placements", "error", "message"),
    [
        (0, "rank:0/cpu", TypeError, "must be a list"),
        (0, [0], TypeError, "malformed placement 0"),
        (0, [], ValueError, "at least one"),
        (0, ["rank:0/cpu", "rank:0/cpu"], ValueError, "rank 0 twice"),
        (0, ["rank:0/cpu", "rank:1/cuda:1"], ValueError, "mixes cpu and cuda"),
        ("N", ["rank:0/cpu"], TypeError, "dim of ChunkShardingSpec"),
    ],
)
def test_bad_spec(dim, placements, error, message):
    with pytest.raises(error, match=message):
        ChunkShardingSpec(dim, placements)


def test_no_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        shard_tensor(torch.ones(2), ProcessMesh([0]), [R])


@pytest.mark.parametrize(
    ("source", "target", "kinds"),
    [
        ([R, R], [Shard(0), Shard(1)], ["local"]),
        ([Shard(0), R], [P, P], ["local"]),
        ([Shard(0), R], [Shard(0), Shard(0)], ["local"]),
        ([Shard(0), Shard(1)], [R, R], ["all_gather"]),
        ([Shard(0), Shard(1)], [Shard(1), Shard(0)], ["all_to_all"]),
        ([Shard(0), R], [R, Shard(0)], ["all_to_all"]),
        ([P, P], [R, R], ["all_reduce"]),
        ([P, P], [Shard(0), Shard(1)], ["reduce_scatter"]),
        # The all-reduce goes where the local tensors are smallest.
        ([P, Shard(0)], [R, R], ["all_reduce", "all_gather"]),
        ([P, R], [R, Shard(0)], ["local", "all_reduce"]),
        ([P, P], [R, Shard(0)], ["reduce_scatter", "all_reduce"]),
    ],
)
def test_plans_on_a_2d_mesh(source, target, kinds):
    mesh = ProcessMesh([[0, 1], [2, 3]])
    steps = plan(make_layout(mesh, source, (8, 8)), make_layout(mesh, target, (8, 8)))
    assert [step.kind.value for step in steps] == kinds


def test_boxes_are_torch_chunks():
    for size, count in itertools.product(range(1, 12), range(1, 6)):
        layout = make_layout(ProcessMesh(range(count)), [Shard(0)], (size,))
        whole = torch.arange(size)
        chunks = [chunk.tolist() for chunk in whole.chunk(count)]
        found = [whole[layout.box(rank).index()].tolist() for rank in range(count)]
        assert found == chunks + [[]] * (count - len(chunks))
