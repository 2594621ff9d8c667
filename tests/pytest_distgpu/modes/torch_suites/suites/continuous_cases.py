"""Subclasses of torch's MultiProcContinuousTest: sound ones, and one with a fault in each test."""

import os
import signal
import sys
import threading
import time
import unittest
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal import common_distributed
from torch.testing._internal.distributed._tensor import common_dtensor

SKIPS = common_distributed.TEST_SKIPS


class Base(common_distributed.MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return "gloo"

    def assert_group_works(self, group=None):
        total = torch.ones(1)
        dist.all_reduce(total, group=group or self.pg)
        self.assertEqual(total.item(), self.world_size)


class State(Base):
    @classmethod
    def _init_pg(cls, rank, world_size, rdvz_file):
        super()._init_pg(rank, world_size, rdvz_file)
        cls.opened = getattr(cls, "opened", 0) + 1

    def test_1_leaves_state(self):
        type(self).subgroup, type(self).pid = dist.new_group([0, 1]), os.getpid()
        os.environ["LEFT"] = "behind"
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        import torch.distributed.elastic.utils.data  # noqa: F401  (the template would learn it)

    def test_2_skips(self):
        sys.exit(SKIPS["generic"].exit_code)

    def test_3_skips_on_one_rank(self):
        if self.rank == 1:
            self.skipTest("not for rank 1")

    def test_4_finds_state(self):
        self.assertEqual((self.pid, self.opened), (os.getpid(), 1))
        self.assertEqual((os.environ["LEFT"], os.environ["LOCAL_RANK"]), ("behind", str(self.rank)))
        self.assert_group_works(self.subgroup)


class Faults(Base):
    def test_a_asserts(self):
        self.assertEqual(self.rank, 0)  # line: asserts

    def test_b_segfaults(self):
        if self.rank == 1:
            os.kill(os.getpid(), signal.SIGSEGV)  # line: segfaults
        dist.barrier()

    def test_c_exits(self):
        if self.rank == 1:
            sys.exit(0)

    def test_d_leaves_at_once(self):
        if self.rank == 1:
            os._exit(0)

    def test_e_hangs(self):
        if self.rank == 1:
            time.sleep(600)  # line: hangs
        dist.barrier()

    def test_f_deadlocks(self):
        dist.recv(torch.ones(1), 1 - self.rank)

    def test_g_mismatch(self):
        dist.all_reduce(torch.ones(1, dtype=[torch.float32, torch.int32][self.rank]))

    def test_h_skip_strands_a_peer(self):
        if self.rank == 1:
            self.skipTest("not for rank 1")
        dist.barrier()

    @unittest.expectedFailure
    def test_i_expected_failure(self):
        self.fail()

    def test_j_passes_after_all_that(self):
        self.assertFalse(hasattr(State, "pid"))
        self.assert_group_works()


@pytest.fixture(autouse=True)
def short_timeout():
    with mock.patch.dict(common_distributed.TIMEOUT_OVERRIDE, test_e_hangs=2):
        yield


class TooFewGpus(Base):
    @classmethod
    def _init_pg(cls, rank, world_size, rdvz_file):
        sys.exit(SKIPS["multi-gpu-2"].exit_code)

    def test_first(self):
        self.fail()

    def test_second(self):
        self.fail()


class LearnsALibrary(Base):
    def test_it(self):
        import ranked

        self.assertEqual(ranked.LOCAL_RANK, self.rank)  # which _init_pg has set


class ImportsItAgain(LearnsALibrary):
    pass


class Threads(Base):
    @pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
    def test_raises(self):
        thread = threading.Thread(target=lambda: 1 / 0)
        thread.start()
        thread.join()


class DTensors(common_dtensor.DTensorContinuousTestBase):
    world_size = 2

    def test_it(self):
        whole = torch.arange(4.0, device=self.device_type)
        sharded = distribute_tensor(whole, self.build_device_mesh(), [Shard(0)])
        self.assertEqual(sharded.full_tensor(), whole)


class OnGpus(Base):
    @classmethod
    def backend_str(cls):
        return "nccl"

    def test_1_sum(self):
        torch.cuda.set_device(self.rank)
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
        self.assertEqual(total.item(), 2)

    def test_2_cpu_tensor(self):
        dist.all_reduce(torch.ones(1))


class OwnLoop(Base):
    world_size = 1

    @classmethod
    def _worker_loop(cls, rank, world_size, rdvz_file, task_queue, completion_queue):
        super()._worker_loop(rank, world_size, rdvz_file, task_queue, completion_queue)

    def test_it(self):
        self.assert_group_works()
