"""Tests in the style of torch's repository, for --distgpu-torch-suites."""

import torch
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.testing._internal import common_fsdp
from torch.testing._internal.common_distributed import requires_nccl, skip_if_lt_x_gpu
from torch.testing._internal.distributed._shard import sharded_tensor as harness


class TestFSDP(common_fsdp.FSDPTest):
    world_size = 2

    @skip_if_lt_x_gpu(2)
    def test_nested(self):
        self._test_fsdp_parity(
            common_fsdp.NestedWrappedModule,
            common_fsdp.FSDPInitMode.RECURSIVE,
            common_fsdp.DEVICEInitMode.DEVICE_BEFORE,
        )


class TestSharded(harness.ShardedTensorTestBase):
    @harness.with_comms
    @skip_if_lt_x_gpu(4)
    @requires_nccl()
    def test_gather(self):
        spec = ChunkShardingSpec(0, [f"rank:{index}/cuda:{index}" for index in range(4)])
        sharded = sharded_tensor.full(spec, (8, 2), 1.0, init_rrefs=True)
        (shard,) = sharded.local_shards()
        self.assertEqual(shard.tensor.device, torch.device("cuda", self.rank))
        (remote,) = sharded.remote_shards()[(self.rank + 1) % 4]
        self.assertEqual(remote.to_here().tensor.shape, (2, 2))  # the peer may still be filling it
        torch.distributed.barrier()
        self.assertEqual(remote.to_here().tensor, shard.tensor)  # by the device map
        torch.distributed.barrier()
        shard.tensor.mul_(self.rank)
        whole = torch.zeros(8, 2, device="cuda:0") if self.rank == 0 else None
        sharded.gather(0, whole)
        if self.rank == 0:
            self.assertEqual(whole[:, 0].tolist(), [0, 0, 1, 1, 2, 2, 3, 3])
