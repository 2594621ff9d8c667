"""Tests whose ranks span two nodes."""

import json
import logging
import os
import signal
import threading
import warnings

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import once
from pytest_distgpu.testcase import DistributedTestCase

NODE = int(os.environ["NODE"])
NAMES = "NODE RANK LOCAL_RANK GROUP_RANK NODE_RANK LOCAL_WORLD_SIZE WORLD_SIZE GROUP_WORLD_SIZE"


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.world_size(1, 2, 3)
def test_places(with_comms):
    places = gathered([int(os.environ[name]) for name in NAMES.split()])
    if with_comms.rank == 0:
        print(json.dumps(places))


@pytest.mark.world_size(2)
@pytest.mark.parametrize("again", [0, 1])
def test_own_group(again):
    dist.init_process_group("gloo")
    x = torch.tensor([NODE + 1])
    dist.all_reduce(x)
    assert x.item() == 3
    dist.destroy_process_group()


class TestCase(DistributedTestCase):
    world_size = 2

    def test_case(self):
        assert self.process_group.size() == 2 and gathered(NODE) == [0, 1]


@pytest.fixture(scope="session")
def maker():
    return NODE, os.getpid()


@pytest.mark.world_size(4)
def test_per_machine(with_comms, tmp_path, maker, request):
    assert maker[0] == NODE and request.getfixturevalue("late") == NODE
    a, b, c, d = gathered((tmp_path, maker))
    assert a == b and c == d and a[0] != c[0] and a[1] != c[1]


@pytest.fixture(scope="session")
def late():
    return NODE


def test_plain():
    assert NODE == 0
    assert not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "TORCHELASTIC_RUN_ID"} & set(os.environ)


def test_fails_remotely(with_comms):
    print("caf\u00e9 from", NODE)
    logging.getLogger().warning("logged on %d", NODE)
    if NODE:
        warnings.warn("warned on node 1", stacklevel=1)
    assert [NODE] == [0]


def test_crashes_remotely(with_comms):
    if NODE:
        os.kill(os.getpid(), signal.SIGSEGV)
    dist.barrier()


def test_mismatch(with_comms):
    dist.all_reduce(torch.ones(2, dtype=torch.int32 if NODE else torch.float32))


@pytest.mark.world_size(2, timeout=3)
def test_hangs_remotely():
    def stuck():
        threading.Event().wait()

    if NODE:
        stuck()


def test_floods(with_comms):
    if NODE:
        print("x" * 12_000_000, "the end")


def test_debugger(with_comms):
    if NODE:
        breakpoint()


@pytest.fixture(scope="session")
def missing():
    if NODE:
        print("looked everywhere")
        raise FileNotFoundError("no data here")
    return "data"


def test_setup_error(with_comms, missing):
    pass


@pytest.mark.skipif(NODE == 1, reason="no such device")
def test_skipped_there(with_comms):
    pass


@pytest.fixture(scope="session")
def lock():
    return threading.Lock() if NODE else "no lock"


def test_unpicklable(with_comms, lock):
    pass


@pytest.mark.world_size(2 + NODE)
def test_other_size():
    pass


@pytest.fixture
@once
def untidy():
    yield
    assert not NODE, "left a mess"


def test_teardown_error(with_comms, untidy):
    pass


@pytest.mark.flaky(reruns=1)
def test_rerun(with_comms):
    with open(f"tries{NODE}", "a") as file:
        file.write("x")
    dist.barrier()
    assert os.path.getsize(f"tries{NODE}") == 2


def test_last_is_local():
    pass
