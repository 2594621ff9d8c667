"""`run()` and `run_script()`."""

import concurrent.futures
import os
import threading
import time
import unittest
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import RankFailure, run, run_script


@dataclass
class Point:
    x: int


def test_closures_and_classes_travel_both_ways():
    offset = 10

    class Local:
        def __init__(self, value):
            self.value = value

    def work(comms, scale):
        x = torch.full((2,), float(comms.rank))
        dist.all_reduce(x)
        return x.share_memory_(), Local(offset * scale), Point(comms.rank)

    results = run(work, world_size=3, args=(2,))
    assert [point for _, _, point in results] == [Point(0), Point(1), Point(2)]
    assert all(x.tolist() == [3, 3] and isinstance(o, Local) for x, o, _ in results)
    assert results[0][1].value == 20


def test_every_call_gets_new_processes():
    pids = [pid for _ in range(2) for pid in run(lambda comms: os.getpid(), world_size=2)]
    assert len({*pids, os.getpid()}) == 5


def test_a_large_result():
    (result,) = run(lambda comms: torch.arange(5_000_000), world_size=1)
    assert torch.equal(result, torch.arange(5_000_000))


def test_without_a_group():
    def work(comms):
        assert comms.group is None
        assert not dist.is_initialized()
        dist.init_process_group("gloo")
        return dist.get_rank()

    assert run(work, world_size=2, init=False) == [0, 1]


def test_a_failure_names_its_rank_and_shows_its_output():
    def work(comms):
        print("before")
        assert [comms.rank] != [1]
        dist.barrier()

    with pytest.raises(RankFailure) as failure:
        run(work, world_size=2)
    assert failure.value.rank == 1
    assert str(failure.value).startswith("rank 1: AssertionError: assert [1] != [1]")
    assert f"test_run.py:{work.__code__.co_firstlineno + 2}\n" in str(failure.value)
    assert "stdout of rank 1:\nbefore" in str(failure.value)


def test_an_early_exit_fails():
    with pytest.raises(RankFailure, match="exited with code 0"):
        run(lambda comms: os._exit(0), world_size=1)


def test_a_hang_fails():
    with pytest.raises(RankFailure, match=r"timed out after 0\.5 s"):
        run(lambda comms: time.sleep(60), world_size=1, init=False, timeout=0.5)


def test_a_skip_is_no_result():
    with pytest.raises(unittest.SkipTest, match="not here"):
        run(lambda comms: pytest.skip("not here"), world_size=2)


def test_from_several_threads():
    def call(n):
        return run(lambda comms: comms.rank + n, world_size=2)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(call, range(4))) == [[n, n + 1] for n in range(4)]


def test_a_variable_that_cannot_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"lock .*variable 'lock'.*Create it inside"):
        run(lambda comms: lock, world_size=1)


def test_a_result_that_cannot_be_pickled_is_named():
    with pytest.raises(RankFailure, match=r"the result cannot be pickled.*ProcessGroup"):
        run(lambda comms: comms, world_size=1)


@pytest.mark.parametrize(
    "keywords, words",
    [
        ({"world_size": 0}, "world_size is 0"),
        ({"world_size": 2, "args": "ab"}, "pass a tuple"),
        ({"world_size": 2, "backend": "nccl", "device": "cpu"}, "NCCL cannot"),
    ],
)
def test_bad_arguments(keywords, words):
    with pytest.raises(ValueError, match=words):
        run(print, **keywords)


@pytest.fixture
def script(tmp_path):
    folder = tmp_path / "é x"
    folder.mkdir()
    (folder / "beside.py").write_text("")
    (folder / "script.py").write_text(
        "import sys, beside, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "print(__name__, dist.get_rank(), sys.argv[2:])\n"
        "print('warned', file=sys.stderr)\n"
        "sys.exit(int(sys.argv[1]) * dist.get_rank())\n"
    )
    return folder / "script.py"


def test_a_script(script):
    outputs = run_script(script, 0, "$a b", world_size=2)
    assert [o.stdout for o in outputs] == [f"__main__ {rank} ['$a b']\n" for rank in (0, 1)]
    assert outputs[1].stderr == "warned\n"


def test_a_script_that_exits_with_an_error(script):
    with pytest.raises(RankFailure, match="rank 1: SystemExit: 3"):
        run_script(script, 3, world_size=2)


def test_a_missing_script(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing\.py"):
        run_script(tmp_path / "missing.py", world_size=2)
