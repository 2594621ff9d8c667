"""Initialising a sharded tensor gives each rank a shard of its own, even from one seed."""

import torch

from fsdp_lite import ChunkShardingSpec, consistent_init, sharded_tensor
from pytest_distgpu.testcase import (
    DistributedTestCase,
    requires_nccl,
    run_tests,
    skip_if_lt_x_gpu,
    with_comms,
)


class TestShardedInit(DistributedTestCase):
    world_size = 4

    def check_initialisers(self, devices):
        spec = ChunkShardingSpec(
            dim=0, placements=[f"rank:{rank}/{device}" for rank, device in enumerate(devices)]
        )
        for initialise, options in [
            (torch.nn.init.uniform_, {"a": 10, "b": 20}),
            (torch.nn.init.normal_, {"mean": 10, "std": 5}),
            (
                torch.nn.init.kaiming_uniform_,
                {"a": 0, "mode": "fan_in", "nonlinearity": "leaky_relu"},
            ),
        ]:
            tensor = sharded_tensor.zeros(spec, 8, 2, dtype=torch.float64)
            (shard,) = tensor.local_shards()
            self.assertEqual(shard.offsets, (2 * self.rank, 0))
            self.assertEqual(shard.tensor.device, torch.device(devices[self.rank]))

            torch.manual_seed(1234)
            initialise(tensor, **options)
            self.assertTrue(shard.tensor.all())
            self.assertEqual(len(tensor.full_tensor().unique()), 16)

            torch.manual_seed(1234)
            with consistent_init():
                initialise(tensor, **options)
            torch.manual_seed(1234)
            expected = initialise(shard.tensor.new_empty(8, 2), **options)
            self.assertEqual(shard.tensor, expected.chunk(4)[self.rank])

    @with_comms
    @skip_if_lt_x_gpu(4)
    @requires_nccl()
    def test_on_gpus(self):
        self.check_initialisers([f"cuda:{rank}" for rank in range(4)])

    @with_comms
    def test_on_cpu(self):
        self.check_initialisers(["cpu"] * 4)


if __name__ == "__main__":
    run_tests()
