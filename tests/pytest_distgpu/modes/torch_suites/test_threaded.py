"""--distgpu-torch-suites, on torch's MultiThreadedTestCase."""

SUITE = """
    import time
    import torch.distributed as dist
    from torch.testing._internal.common_distributed import MultiThreadedTestCase

    class Case(MultiThreadedTestCase):
        world_size = 2

        def setUp(self):
            super().setUp()
            self._spawn_threads()

        def test_1_hangs(self):
            if self.rank:
                time.sleep(3600)  # line: sleeps
            dist.barrier()

        def test_2_passes(self):
            dist.barrier()
"""


def test_the_timeout_covers_it(make_suite):
    run = make_suite(SUITE).run("--distgpu-torch-suites", "--distgpu-timeout=3", dynamo=True)
    assert run.statuses == {"Case::test_1_hangs": "failed", "Case::test_2_passes": "passed"}
    assert f"rank 1 still running at test_it.py:{run.line('sleeps')}" in run.output
