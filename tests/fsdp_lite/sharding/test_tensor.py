"""Building a ShardedTensor, looking at it, and what it refuses."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from fsdp_lite import (
    ChunkShardingSpec,
    Partial,
    ProcessMesh,
    Replicate,
    Shard,
    ShardedTensor,
    shard_tensor,
    sharded_tensor,
)
from pytest_distgpu import record_collectives

MESH = ProcessMesh([0, 1])


def on_cpu(dim, ranks):
    return ChunkShardingSpec(dim, [f"rank:{rank}/cpu" for rank in ranks])


def test_constructors(with_comms):
    spec = on_cpu(0, [0, 1])
    for tensor, expected in [
        (sharded_tensor.zeros(spec, 5, 2), torch.zeros(5, 2)),
        (sharded_tensor.ones(spec, (5, 2), dtype=torch.int8), torch.ones(5, 2, dtype=torch.int8)),
        (sharded_tensor.ones(spec, torch.Size([0, 2])), torch.ones(0, 2)),
        (sharded_tensor.full(spec, [5, 2], 7), torch.full((5, 2), 7)),
        (sharded_tensor.full(spec, (1,), True), torch.full((1,), True)),
        (sharded_tensor.full(spec, 5, 2, fill_value=0.1, dtype=torch.float64), None),
        (sharded_tensor.ones(MESH, 5, 2, placements=[Partial()]), torch.ones(5, 2)),
        (sharded_tensor.ones(MESH, placements=[Replicate()]), torch.ones(())),
    ]:
        if expected is None:
            expected = torch.full((5, 2), 0.1, dtype=torch.float64)
        assert_close(tensor.full_tensor(), expected, rtol=0, atol=0)
    drawn = sharded_tensor.rand(spec, 50, 2).full_tensor()
    assert 0 <= drawn.min() <= drawn.max() < 1
    assert len(drawn.unique()) == 100


def test_constructors_allocate_only_the_shard(with_comms):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                sizes.append(result.untyped_storage().nbytes())
            return result

    spec = on_cpu(1, [0, 1])
    with Watch(), record_collectives() as records:
        for name in ["empty", "zeros", "ones", "rand"]:
            getattr(sharded_tensor, name)(spec, 10, 100)
        sharded_tensor.full(spec, (10, 100), 2.0)
    assert max(sizes) == 10 * 50 * 4
    assert not records


@pytest.mark.world_size(4)
def test_uneven_shards_in_any_rank_order_with_a_rank_left_out(with_comms):
    whole = torch.arange(12.0).view(3, 4)
    tensor = shard_tensor(whole, on_cpu(-1, [3, 0, 2]))
    found = [(s.offsets, s.sizes, s.tensor.tolist()) for s in tensor.local_shards()]
    assert found == {
        3: [((0, 0), (3, 2), whole[:, :2].tolist())],
        0: [((0, 2), (3, 2), whole[:, 2:].tolist())],
        2: [((0, 4), (3, 0), [[], [], []])],
        1: [],
    }[with_comms.rank]  # fmt: skip
    assert (tensor.size(), tensor.size(-1), tensor.dim(), tensor.numel()) == ((3, 4), 4, 2, 12)
    assert_close(tensor.full_tensor(), whole)


@pytest.mark.world_size(4)
def test_dims_mapping_and_repr(with_comms):
    mesh = ProcessMesh([[0, 1], [2, 3]])
    tensor = sharded_tensor.empty(mesh, 4, 6, 8, placements=[Shard(-1), Shard(0)])
    assert tensor.dims_mapping == [1, -1, 0]
    assert tensor.reshard([Shard(1), Shard(1)]).dims_mapping == [-1, (0, 1), -1]
    assert repr(tensor) == (
        "ShardedTensor(shape=(4, 6, 8), dtype=torch.float32, mesh=ProcessMesh([[0, 1], [2, 3]]), "
        "placements=[Shard(2), Shard(0)], device='cpu')"
    )


def test_shard_tensor_takes_the_values_of_one_rank(with_comms):
    mine = torch.arange(12.0).view(4, 3).t().requires_grad_() + with_comms.rank
    for placement in [Shard(0), Shard(1), Replicate(), Partial()]:
        for options in [{}, {"src_rank": 1}]:
            expected = mine.detach() - with_comms.rank + options.get("src_rank", 0)
            assert_close(shard_tensor(mine, MESH, [placement], **options).full_tensor(), expected)
    with record_collectives() as records:
        cut = shard_tensor(mine, MESH, [Shard(1)], src_rank=None)
    assert not records
    assert_close(cut.local_shards()[0].tensor, mine.chunk(2, 1)[with_comms.rank])


def test_from_local(with_comms):
    local = torch.full((2 - with_comms.rank,), with_comms.rank + 1.0)
    joined = ShardedTensor.from_local(local, MESH, [Shard(0)], size=(3,))
    assert joined.full_tensor().tolist() == [1, 1, 2]
    assert ShardedTensor.from_local(local[:1], MESH, [Partial()]).full_tensor().tolist() == [3]


def test_elementwise_ops_and_copies(with_comms):
    whole = torch.arange(1.0, 7).view(3, 2)
    tensor = shard_tensor(whole, MESH, [Shard(0)])
    for function in [
        lambda x: 1 - x * x / 2,
        lambda x: torch.tensor(2.0) * x**2,
        lambda x: torch.where((x > 2) & ~(x == 5), x, -x),
        lambda x: x.clone().mul_(3).clamp_(max=10).to(torch.float64),
        lambda x: torch.zeros_like(x).copy_(x.log()),
        lambda x: copy.deepcopy(x).add_(1),
        lambda x: pickle.loads(pickle.dumps(x)),
    ]:
        assert_close(function(tensor).full_tensor(), function(whole))
    assert (tensor > 5).any()  # true on rank 1 only
    assert not (tensor > 6).any()
    assert_close(tensor.full_tensor(), whole)


def test_a_rank_that_is_left_out_of_a_scalar_agrees_on_its_dtype(with_comms):
    scalar = shard_tensor(torch.tensor(2.0), ProcessMesh([1]), [Replicate()])
    product = scalar * torch.tensor(3.0, dtype=torch.float64)
    assert product.dtype == torch.float64
    assert scalar.fill_(product) is scalar
    assert (product.full_tensor(), scalar.full_tensor()) == (6, 6)


def test_a_pickled_shard_does_not_pass_for_another_ranks(with_comms):
    def from_peer(placement):
        pickles = [None, None]
        tensor = shard_tensor(torch.arange(4.0), MESH, [placement])
        torch.distributed.all_gather_object(pickles, pickle.dumps(tensor))
        return pickle.loads(pickles[1 - with_comms.rank])

    for placement in [Shard(0), Partial()]:
        with pytest.raises(ValueError, match=f"rank {1 - with_comms.rank} pickled.*full_tensor"):
            from_peer(placement)
    assert from_peer(Replicate()).full_tensor().tolist() == [0, 1, 2, 3]


def test_bad_input_raises_on_every_rank_before_any_collective(with_comms):
    whole = torch.ones(4, 2)
    tensor = shard_tensor(whole, MESH, [Shard(0)])
    other, terms = tensor.reshard([Shard(1)]), tensor.reshard([Partial()])
    integers = shard_tensor(whole.long(), MESH, [Partial()])
    spec = on_cpu(0, [0, 1])
    far = ChunkShardingSpec(0, ["rank:0/cuda:99", "rank:1/cuda:99"])
    cases = [
        (lambda: sharded_tensor.ones(on_cpu(0, [0, 2]), 4), ValueError, "rank 2.*world size is 2"),
        (lambda: sharded_tensor.ones(on_cpu(2, [0, 1]), 4, 2), IndexError, "dim 2 is out of range"),
        (lambda: sharded_tensor.ones(spec), IndexError, "scalar cannot be split"),
        (lambda: sharded_tensor.ones(spec, 4, -1), ValueError, "negative"),
        (lambda: sharded_tensor.ones(spec, 4.0), TypeError, "size must be an integer"),
        (lambda: sharded_tensor.ones(4, 2), TypeError, "ChunkShardingSpec or ProcessMesh"),
        (lambda: sharded_tensor.ones(MESH, 4), TypeError, "needs placements"),
        (lambda: sharded_tensor.ones(spec, 4, device="cpu"), TypeError, "its own devices"),
        (lambda: sharded_tensor.ones(far, 4), ValueError, "needs cuda:99"),
        (lambda: sharded_tensor.full(spec, 4, 2), TypeError, "a size and a value"),
        (lambda: shard_tensor(whole, ProcessMesh([1, 5]), [Shard(0)]), ValueError, "rank 5"),
        (lambda: shard_tensor(whole, MESH, [Shard(-3)]), IndexError, "dim -3 .* from -2 to 1"),
        (lambda: shard_tensor(whole, MESH, Shard(1)), TypeError, r"such as \[Shard\(1\)\]"),
        (lambda: shard_tensor(whole, MESH, [Replicate]), TypeError, "not a placement"),
        (lambda: shard_tensor(whole, MESH, [Shard(0)] * 2), ValueError, "1-D .* got 2"),
        (lambda: shard_tensor(whole, spec, [Shard(0)]), TypeError, "its own placements"),
        (lambda: shard_tensor(whole, spec, src_rank=2), ValueError, "src_rank names rank 2"),
        (lambda: shard_tensor([1, 2], spec), TypeError, "not list"),
        (lambda: shard_tensor(tensor, spec), TypeError, "reshard"),
        (lambda: shard_tensor(whole.to_sparse(), spec), TypeError, "dense"),
        (lambda: ShardedTensor(whole), TypeError, "shard_tensor"),
        (lambda: ShardedTensor.from_local(whole, spec), TypeError, "size="),
        (lambda: ShardedTensor.from_local(whole, spec, size=(4, 2)), ValueError, r"\(2, 2\)"),
        (lambda: tensor.reshard([Shard(2)]), IndexError, "dim 2"),
        (lambda: tensor.reshard(ProcessMesh([2]), [Replicate()]), ValueError, "rank 2"),
        (lambda: tensor.reshard(), TypeError, "needs placements"),
        (lambda: tensor.size(2), IndexError, "dim 2"),
        (lambda: tensor + other, ValueError, "one shape and layout"),
        (lambda: tensor + whole, TypeError, "plain tensor"),
        (lambda: whole + tensor, TypeError, "plain tensor"),
        (lambda: terms + 1, ValueError, "Partial"),
        (lambda: terms.copy_(torch.tensor(1.0)), ValueError, "Partial"),
        (lambda: integers.copy_(terms), ValueError, "another dtype"),
        (lambda: torch.add(torch.tensor(1.0), 1, out=tensor), NotImplementedError, "out="),
        (lambda: setattr(tensor, "requires_grad", True), NotImplementedError, "requires_grad"),
        (lambda: torch.tensor(1.0).add_(tensor), NotImplementedError, "plain tensor"),
        (lambda: torch.matmul(tensor, whole.t()), NotImplementedError, "torch.matmul"),
        (lambda: torch.cat([tensor, tensor]), NotImplementedError, "torch.cat"),
        (lambda: torch.where(tensor > 0), NotImplementedError, "torch.where"),
        (lambda: torch.nn.functional.relu(tensor), NotImplementedError, "relu"),
        (lambda: tensor.sum(), NotImplementedError, "Tensor.sum.*full_tensor"),
        (lambda: tensor @ whole.t(), NotImplementedError, "matmul"),
        (lambda: tensor % 2, NotImplementedError, "%"),
        (lambda: tensor[0], NotImplementedError, "indexing"),
        (lambda: bool(tensor), NotImplementedError, "bool"),
    ]
    with record_collectives() as records:
        for call, error, message in cases:
            with pytest.raises(error, match=message):
                call()
    assert not records
    assert not hasattr(tensor, "sum")
    assert_close(tensor.full_tensor(), whole)
