"""Test cases as they are written for torch's harness. Nothing here knows of the plugin."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time
import unittest
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal import common_distributed, common_utils
from torch.testing._internal.common_distributed import MultiProcessTestCase, skip_if_lt_x_gpu
from torch.testing._internal.common_fsdp import FSDPTest, FSDPTestMixin
from torch.testing._internal.distributed._shard import sharded_tensor
from torch.testing._internal.distributed._tensor import common_dtensor

SIZE_ON_IMPORT = os.environ.get("WORLD_SIZE")
common_distributed.TIMEOUT_OVERRIDE["test_hangs"] = 3


def note(event):
    with open("events", "a") as file:
        print(event, os.getpid(), file=file)


class TwoRanks(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def open_group(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        # gloo lets one rank return while its peer still connects, which an exit would then break.
        store.set(f"connected/{self.rank}", "")
        store.wait([f"connected/{rank}" for rank in range(self.world_size)])


class Verdicts(TwoRanks):
    def test_passes(self):
        self.open_group()
        total = torch.tensor(self.rank + 1)
        dist.all_reduce(total)
        print("seen by", self.rank)
        self.assertEqual(total.item(), 3)

    def test_asserts(self):
        self.open_group()
        assert self.rank + 10 == 10  # line: assert
        dist.barrier()

    def test_segfaults(self):
        if self.rank == 1:
            ctypes.string_at(0)  # line: segfault

    def test_exits_early(self):
        if self.rank == 1:
            sys.exit(0)

    def test_leaves_at_once(self):
        if self.rank == 1:
            os._exit(0)

    def test_pytest_fail(self):
        if self.rank == 1:
            pytest.fail("not on this rank")

    def test_long_message(self):
        raise ValueError("x" * 1_000_000)

    def test_hangs(self):
        if self.rank == 1:
            time.sleep(600)

    def test_mismatch(self):
        self.open_group()
        dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][self.rank]))

    def test_skips(self):
        self.skipTest("not today")

    @skip_if_lt_x_gpu(8)
    def test_skips_by_exit_code(self):
        raise AssertionError

    def test_skips_by_leaving_at_once(self):
        os._exit(common_distributed.TEST_SKIPS["no_cuda"].exit_code)

    def test_skip_strands_a_peer(self):
        self.open_group()
        if self.rank == 0:
            self.skipTest("not today")
        dist.barrier()

    def test_slow_failure_beside_a_skip(self):
        if self.rank == 0:
            self.skipTest("not today")
        time.sleep(1.8)  # longer than peers are given once a rank has failed
        raise KeyError("lost")

    @unittest.expectedFailure
    def test_expected_failure(self):
        self.assertEqual(self.rank, 0)

    @pytest.mark.xfail(raises=RuntimeError, strict=True)
    def test_xfail_mark(self):
        self.assertEqual(self.rank, 0)

    def test_pytest_xfail(self):
        pytest.xfail("known")

    def test_warns(self):
        warnings.warn("only a warning", stacklevel=1)

    @pytest.mark.world_size(2)
    def test_marked(self):
        pass

    @common_utils.parametrize("width", [1, 2])
    def test_width(self, width):
        self.assertEqual(width, 1)


common_utils.instantiate_parametrized_tests(Verdicts)


class Lifecycle(MultiProcessTestCase):
    @property
    def world_size(self):
        return os.environ["RANKS_WANTED"]

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        note("setUpClass")

    def setUp(self):
        super().setUp()
        note("setUp")
        os.environ["RANKS_WANTED"] = "3"
        Path(self.file_name).write_text("from setUp")
        with mock.patch.dict(os.environ, AT_THE_START="yes", TORCH_DISTRIBUTED_DEBUG="INFO"):
            self._spawn_processes()

    def tearDown(self):
        for process in self.processes:
            note(f"exit-{process.exitcode}-of-{process.pid}")
        super().tearDown()

    def test_it(self):
        note("rank")
        assert Path(self.file_name).read_text() == "from setUp"
        assert os.environ["AT_THE_START"] == "yes"
        assert dist.get_debug_level() == dist.DebugLevel.INFO
        assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"} & os.environ.keys()
        assert multiprocessing.get_start_method() == "spawn"
        assert torch.initial_seed() == common_utils.SEED


class ReturnCodes(TwoRanks):
    def setUp(self):
        super().setUp()
        name = self._testMethodName
        test = getattr(self, name).__wrapped__
        if name.startswith("test_special"):
            self.special_return_code_checks = {test: -signal.SIGKILL if "signal" in name else 3}
        if name.startswith("test_unchecked"):
            self.skip_return_code_checks = [test]

    def test_special(self):
        sys.exit(3)

    def test_special_signal(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def test_special_missed(self):
        pass

    def test_unchecked(self):
        self.open_group()
        if self.rank == 0:
            sys.exit(5)
        with self.assertRaises(RuntimeError):
            dist.barrier()

    def test_unchecked_raises(self):
        raise ValueError("still an error")

    def test_unlisted(self):
        if self.rank == 1:
            sys.exit(3)


class OwnCheck(TwoRanks):
    def _check_return_codes(self, fn, elapsed_time):
        if self._testMethodName == "test_codes":
            self.assertEqual([process.exitcode for process in self.processes], [4, 5])
        elif self._testMethodName == "test_pipe":
            self.assertIn("ValueError: wanted", self.pid_to_pipe[self.processes[1].pid].recv())
        elif self._testMethodName == "test_error":
            with self.assertRaisesRegex(RuntimeError, "ValueError: wanted"):
                super()._check_return_codes(fn, elapsed_time)
        elif self._testMethodName == "test_crash":
            super()._check_return_codes(fn, elapsed_time)

    def test_codes(self):
        sys.exit(4 + self.rank)

    def test_pipe(self):
        raise ValueError("wanted")

    def test_error(self):
        raise ValueError("wanted")

    def test_crash(self):
        if self.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def test_mismatch(self):
        Verdicts.test_mismatch(self)


class OwnRun(TwoRanks):
    destroy_pg_upon_exit = False

    @classmethod
    def _run(cls, rank, test_name, file_name, pipe, **kwargs):
        self = cls(test_name)
        self.rank, self.file_name = rank, file_name
        if test_name == "test_never_reached":
            raise OSError("no such device")
        self.open_group()
        try:
            self.run_test(test_name, pipe)
        finally:
            dist.barrier()
        sys.exit(0)

    def test_has_a_group(self):
        self.assertEqual(dist.get_rank(), self.rank)

    def test_never_reached(self):
        pass

    def test_fails_before_a_wait(self):
        if self.rank == 0:
            raise ValueError("told at once")
        dist.recv(torch.empty(1), 0)


class Epilogue(TwoRanks):
    @classmethod
    def _run(cls, *args, **kwargs):
        super()._run(*args, **kwargs)
        raise RuntimeError("barrier timeout")

    def test_fails(self):
        pass

    def test_after_a_skip(self):
        if self.rank == 0:
            self.skipTest("not today")


class NoStart(MultiProcessTestCase):
    def test_it(self):
        raise AssertionError


class OwnStart(MultiProcessTestCase):
    world_size = 1
    inherited = None

    def setUp(self):
        super().setUp()
        OwnStart.inherited = "by a fork"
        self._start_processes(multiprocessing.get_context("fork").Process)

    def test_it(self):
        self.assertEqual(self.inherited, "by a fork")


class TooMany(TwoRanks):
    world_size = 1000

    def test_it(self):
        pass


class FsdpOnAccelerators(FSDPTest):
    world_size = 8

    def test_it(self):
        self.assertEqual(self.process_group.size(), 8)


class Fsdp(FSDPTest):
    world_size = 2
    _run = vars(FSDPTestMixin)["_run"]  # FSDPTest's own skips without accelerators

    def test_subtests(self):
        self.run_subtests({"scale": [1, 2, 3]}, self.check)

    def test_failing_subtest(self):
        self.run_subtests({"scale": [1, -1]}, self.check)

    def check(self, scale):
        total = torch.tensor(scale)
        dist.all_reduce(total, group=self.process_group)
        self.assertEqual(total.item(), 2 * abs(scale))


class DTensors(common_dtensor.DTensorTestBase):
    world_size = 2

    @common_dtensor.with_comms
    def test_it(self):
        whole = torch.arange(8.0)
        split = distribute_tensor(whole, self.build_device_mesh(), [Shard(0)])
        self.assertEqual(split.to_local(), whole.chunk(2)[self.rank])
        self.assertEqual(split.full_tensor(), whole)


class ShardedTensors(sharded_tensor.ShardedTensorTestBase):
    @sharded_tensor.with_comms(init_rpc=False, backend="gloo")
    def test_it(self):
        from torch.distributed._shard import sharded_tensor, sharding_spec

        spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(4)])
        (shard,) = sharded_tensor.ones(spec, 8, 3).local_shards()
        self.assertEqual(shard.metadata.shard_offsets, [2 * self.rank, 0])


def test_plain():
    assert multiprocessing.current_process().name == "MainProcess"
