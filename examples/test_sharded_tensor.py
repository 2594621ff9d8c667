"""Sharded tensors and sharding rules. Run with: pytest examples/test_sharded_tensor.py"""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fsdp_lite import (
    ChunkShardingSpec,
    ProcessMesh,
    Shard,
    consistent_init,
    shard_tensor,
    sharded_tensor,
)
from fsdp_lite.spmd import TensorSpec, trace
from pytest_distgpu import record_collectives


@pytest.mark.world_size(2, 3)
def test_initial_weights_do_not_depend_on_the_world_size(with_comms):
    ranks = range(with_comms.world_size)
    spec = ChunkShardingSpec(dim=0, placements=[f"rank:{rank}/cpu" for rank in ranks])
    weight = sharded_tensor.empty(spec, 8, 4)

    torch.manual_seed(0)
    with consistent_init():
        torch.nn.init.kaiming_uniform_(weight)

    torch.manual_seed(0)
    assert_close(weight.full_tensor(), torch.nn.init.kaiming_uniform_(torch.empty(8, 4)))


@pytest.mark.world_size(2)
def test_rows_become_columns_without_a_gather(with_comms):
    whole = torch.arange(24.0, device=with_comms.device).view(4, 6)
    rows = shard_tensor(whole, ProcessMesh([0, 1]), [Shard(0)])

    with record_collectives() as records:
        columns = rows.reshard([Shard(1)])

    assert [record.op for record in records] == ["all_to_all_single"]
    assert_close(columns.local_shards()[0].tensor, whole.chunk(2, dim=1)[with_comms.rank])


@pytest.mark.world_size(2)
def test_tensor_parallel_mlp(with_comms):
    def mlp(x, up, down):
        return F.gelu(x @ up) @ down

    program = trace(
        mlp,
        ProcessMesh([0, 1]),
        x=TensorSpec((4, 8)),
        up=TensorSpec((8, 32), [Shard(1)]),
        down=TensorSpec((32, 8), [Shard(0)]),
    )
    print(program)

    torch.manual_seed(0)  # whole inputs must be equal on all ranks
    x, up, down = (torch.rand(s, device=with_comms.device) for s in [(4, 8), (8, 32), (32, 8)])
    with record_collectives() as records:
        output, _ = program.run(x=x, up=up, down=down)

    assert [record.op for record in records] == ["all_reduce"]
    assert_close(output.full_tensor(), mlp(x, up, down))
