"""The suite in torch's wheel, on gloo."""

from torch.testing._internal.distributed import distributed_test as theirs


class Gloo(theirs.TestDistBackend, theirs.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
