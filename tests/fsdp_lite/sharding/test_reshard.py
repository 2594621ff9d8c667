"""Every layout turns into every other, by the cheapest collective."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from fsdp_lite import (
    ChunkShardingSpec,
    Partial,
    ProcessMesh,
    Replicate,
    Shard,
    ShardedTensor,
    shard_tensor,
)
from pytest_distgpu import record_collectives

pytestmark = pytest.mark.cpu_suffices

R, P = Replicate(), Partial()
SIZES = [0, 1, 1, 2, 3, 4, 5, 7, 8, 9]


def numbered(shape, device):
    return torch.arange(1, torch.Size(shape).numel() + 1, device=device).view(shape).double()


def layouts(mesh, ndim):
    return list(itertools.product([R, P, *map(Shard, range(ndim))], repeat=mesh.ndim))


def spread(whole, mesh, placements):
    """Like shard_tensor, but every term of a sum is nonzero, so a lost one shows."""
    tensor = shard_tensor(whole, mesh, placements, src_rank=None)
    for shard in tensor.local_shards():
        where = (torch.tensor(mesh.ranks).view(mesh.shape) == dist.get_rank()).nonzero()[0]
        for axis, (placement, count) in enumerate(zip(placements, mesh.shape, strict=True)):
            if placement == P:
                shard.tensor.add_(1000 * (axis + 1) * (1 if where[axis] else 1 - count))
    return tensor


def check(tensor, whole, context):
    assert tensor.shape == whole.shape, context
    if P in tensor.placements:
        tensor = tensor.reshard([R if p == P else p for p in tensor.placements])
    shards = tensor.local_shards()
    assert len(shards) == (dist.get_rank() in tensor.mesh.ranks), context
    for shard in shards:
        index = tuple(slice(o, o + n) for o, n in zip(shard.offsets, shard.sizes, strict=True))
        assert torch.equal(shard.tensor, whole[index]), context


@pytest.mark.parametrize(
    ("ranks", "shapes"),
    [
        pytest.param([0], [(3, 2)], marks=pytest.mark.world_size(1), id="one"),
        pytest.param(
            [2, 0, 1],
            [(), (1,), (6, 3), (4, 1), (0, 3), (2, 5, 7)],
            marks=pytest.mark.world_size(3),
            id="1d",
        ),
        pytest.param([[3, 1], [0, 2]], [(5, 3)], marks=pytest.mark.world_size(4), id="2d"),
    ],
)
def test_every_pair_of_layouts(with_comms, ranks, shapes):
    mesh = ProcessMesh(ranks)
    for shape in shapes:
        whole = numbered(shape, with_comms.device)
        for source, target in itertools.product(layouts(mesh, len(shape)), repeat=2):
            moved = spread(whole, mesh, source).reshard(target)
            assert moved.placements == target
            check(moved, whole, (shape, source, target))


MESHES = {
    4: [[0, 1, 2, 3], [3, 1, 0], [2], [1, 2], [[0, 1], [2, 3]], [[2, 0], [3, 1]], [[0], [3]]],
    6: [[[0, 1, 2], [3, 4, 5]], [[5, 0], [1, 4], [2, 3]], [[[4, 1]], [[0, 2]]]],
}


@pytest.mark.world_size(4, 6)
def test_random_round_trips(with_comms):
    rng = random.Random(0)
    meshes = [ProcessMesh(ranks) for ranks in MESHES[with_comms.world_size]]
    for _ in range(120 if with_comms.world_size == 4 else 40):
        shape = tuple(rng.choices(SIZES, k=rng.randrange(4)))
        whole = numbered(shape, with_comms.device)
        first = rng.choice(meshes)
        second = rng.choice([first, rng.choice(meshes)])
        source, target = (rng.choice(layouts(mesh, len(shape))) for mesh in (first, second))
        context = (shape, first, source, second, target)
        moved = spread(whole, first, source).reshard(second, target)
        check(moved, whole, context)
        assert torch.equal(moved.reshard(first, source).full_tensor(), whole), context


@pytest.mark.world_size(4)
def test_local_shards_equal_dtensors(with_comms):
    from torch.distributed import tensor as dt
    from torch.distributed.device_mesh import DeviceMesh

    def theirs(placements):
        return [dt.Shard(p.dim) if isinstance(p, Shard) else dt.Replicate() for p in placements]

    rng = random.Random(1)
    for ranks in ([0, 1, 2, 3], [[0, 1], [2, 3]]):
        mesh, peer_mesh = ProcessMesh(ranks), DeviceMesh(with_comms.device.type, ranks)
        for _ in range(25):
            shape = tuple(rng.choices(SIZES[1:], k=rng.randint(1, 3)))
            whole = numbered(shape, with_comms.device)
            source, target = rng.choices([x for x in layouts(mesh, len(shape)) if P not in x], k=2)
            ours = shard_tensor(whole, mesh, source)
            peer = dt.distribute_tensor(whole, peer_mesh, theirs(source))
            for a, b in [
                (ours, peer),
                (ours.reshard(target), peer.redistribute(peer_mesh, theirs(target))),
            ]:
                local, expected = a.local_shards()[0].tensor, b.to_local()
                assert local.tolist() == expected.tolist(), (shape, source, target)


@pytest.mark.world_size(4)
def test_cheapest_collective(with_comms):
    mesh = ProcessMesh(range(4))
    whole = numbered((8, 8), with_comms.device)

    def calls(source, target):
        tensor = spread(whole, mesh, [source])
        with record_collectives() as records:
            tensor.reshard([target])
        return [(record.op, record.nbytes) for record in records]

    for source, target in [(R, Shard(0)), (R, P), (Shard(1), P), (P, P), (Shard(1), Shard(-1))]:
        assert calls(source, target) == []
    assert calls(Shard(0), Shard(1)) == [("all_to_all_single", whole.nbytes // 4)]
    assert calls(P, R) == [("all_reduce", whole.nbytes)]
    ((op, nbytes),) = calls(P, Shard(0))
    assert op in ("reduce_scatter_tensor", "all_to_all_single")
    assert nbytes == whole.nbytes
    gather = calls(Shard(0), R)
    assert {op for op, _ in gather} in ({"all_gather_into_tensor"}, {"broadcast"})
    assert {nbytes for _, nbytes in gather} == {whole.nbytes // 4}


@pytest.mark.world_size(3)
def test_reordering_ranks_sends_only_shards(with_comms):
    whole = numbered((6, 2), with_comms.device)
    tensor = shard_tensor(whole, ProcessMesh([0, 1, 2]), [Shard(0)])
    with record_collectives() as records:
        moved = tensor.reshard(ProcessMesh([2, 0, 1]), [Shard(0)])
    assert [(r.op, r.nbytes) for r in records] == [("all_to_all_single", whole.nbytes // 3)]
    assert_close(moved.local_shards()[0].tensor, whole.chunk(3)[(with_comms.rank + 1) % 3])


@pytest.mark.world_size(3)
def test_large_shards_in_a_reordered_subgroup(with_comms):
    whole = numbered((401, 401), with_comms.device)  # gloo gathers a megabyte another way
    mesh = ProcessMesh([2, 1])
    for source, target in [(Shard(0), R), (Shard(1), R), (P, Shard(1))]:
        check(spread(whole, mesh, [source]).reshard([target]), whole, (source, target))


def test_every_dtype(with_comms):
    mesh = ProcessMesh([0, 1])
    integers = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
    for dtype in [*integers, torch.float16, torch.bfloat16, torch.complex64]:
        whole = (numbered((3, 5), with_comms.device) % 3).to(dtype)
        for source, target in itertools.product(layouts(mesh, 2), repeat=2):
            moved = shard_tensor(whole, mesh, source).reshard(target)
            assert_close(moved.full_tensor(), whole, rtol=0, atol=0)


def test_infinities_and_nan_survive(with_comms):
    mesh = ProcessMesh([0, 1])
    whole = torch.tensor([[torch.inf, -torch.inf, torch.nan]] * 3, device=with_comms.device)
    for source, target in itertools.product(layouts(mesh, 2), repeat=2):
        moved = shard_tensor(whole, mesh, source).reshard(target)
        assert_close(moved.full_tensor(), whole, equal_nan=True)


def test_results_share_no_memory_with_their_source(with_comms):
    mesh = ProcessMesh([0, 1])
    whole = numbered((4, 4), with_comms.device)
    for source, target in itertools.product(layouts(mesh, 2), repeat=2):
        given = whole.clone()
        tensor = shard_tensor(given, mesh, source, src_rank=None)
        given.zero_()
        tensor.reshard(target).local_shards()[0].tensor.zero_()
        tensor.full_tensor().zero_()
        assert_close(tensor.full_tensor(), whole)


def test_ways_to_name_the_target(with_comms):
    mesh = ProcessMesh([0, 1])
    tensor = shard_tensor(numbered((4, 4), "cpu"), mesh, [Shard(0)])
    for moved in [
        tensor.reshard([Shard(1)]),
        tensor.reshard(placements=(Shard(-1),)),
        tensor.reshard(mesh, [Shard(1)]),
        tensor.reshard(ChunkShardingSpec(-1, ["rank:0/cpu", "rank:1/cpu"])),
    ]:
        assert (moved.mesh, moved.placements, moved.dims_mapping) == (mesh, (Shard(1),), [-1, 0])


@pytest.mark.world_size(4)
def test_subgroups_follow_a_new_default_group(tmp_path, rank):
    mesh = ProcessMesh([[0, 1], [2, 3]])
    for attempt in range(2):
        store = dist.FileStore(str(tmp_path / f"store{attempt}"), 4)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=4)
        terms = ShardedTensor.from_local(torch.ones(2), mesh, [P, R])
        assert terms.full_tensor().tolist() == [2, 2]
        dist.barrier()
        dist.destroy_process_group()
