"""The suite that ships in the wheel of torch. BACKEND and WORLD_SIZE say how it runs."""

from torch.testing._internal.distributed import distributed_test


class TestNccl(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
