"""Tests that patch what the harness uses, in ranks and in the pytest process."""

import contextlib
import os
import socket
import time
import warnings
from unittest import mock

import freezegun
import pytest
import time_machine
import torch
import torch.distributed as dist
from pyfakefs.fake_filesystem_unittest import Patcher
from pytest_socket import SocketBlockedError

from pytest_distgpu import RankFailure, once, run

TARGETS = [
    "builtins.open",
    "builtins.print",
    "json.dumps",
    "json.loads",
    "os.close",
    "os.getpid",
    "os.listdir",
    "os.mkdir",
    "os.open",
    "os.read",
    "os.write",
    "pickle.dumps",
    "pickle.loads",
    "select.poll",
    "shutil.rmtree",
    "socket.socketpair",
    "subprocess.Popen",
    "tempfile.mkdtemp",
    "time.monotonic",
    "time.perf_counter",
    "time.process_time",
    "time.sleep",
]
sleep = time.sleep


@contextlib.contextmanager
def mocks():
    with contextlib.ExitStack() as stack:
        made = {name: stack.enter_context(mock.patch(name)) for name in TARGETS}
        yield
    assert {name: one.mock_calls for name, one in made.items() if one.mock_calls} == {}


PATCHES = {
    "freezegun": lambda: freezegun.freeze_time("2020-01-01"),
    "time_machine": lambda: time_machine.travel(0, tick=False),
    "pyfakefs": Patcher,
    "mocks": mocks,
}


@pytest.fixture(params=PATCHES)
def patched(request, with_comms):
    with PATCHES[request.param]():
        yield


@pytest.fixture(params=PATCHES)
@once
def patched_in_pytest(request):
    with PATCHES[request.param]():
        yield


def test_sound(patched, record_property):
    record_property("answer", 42)
    warnings.warn("a warning", stacklevel=1)
    dist.all_reduce(torch.ones(1))
    sleep(0.3)  # long enough to be probed


def test_mismatch(patched, rank):
    dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)


@pytest.mark.world_size(2, device="cpu")  # by NCCL's rules, these ranks would not even connect
def test_deadlock(patched, patched_in_pytest_too, rank):
    dist.recv(torch.ones(1), 1 - rank)


@pytest.fixture
@once
def patched_in_pytest_too(request):
    with PATCHES[request.node.callspec.params["patched"]]():
        yield


@pytest.mark.world_size(2, timeout=0.3)
def test_overrun(patched_in_pytest):
    sleep(20)


def test_run(patched_in_pytest):
    assert run(lambda comms: comms.rank, world_size=2) == [0, 1]
    with pytest.raises(RankFailure, match="rank 1: ZeroDivisionError"):
        run(lambda comms: 1 / (1 - comms.rank), world_size=2)


@pytest.mark.world_size(2)
def test_fs(fs):
    fs.create_file("/data/x")
    assert os.listdir("/data") == ["x"]


@pytest.mark.disable_socket
@pytest.mark.filterwarnings("ignore:A test tried to use socket")
def test_sockets_off(with_comms):
    dist.barrier()
    with pytest.raises(SocketBlockedError):
        socket.socket()


@pytest.mark.disable_socket
def test_run_with_sockets_off():
    assert run(lambda comms: comms.rank, world_size=2) == [0, 1]


@pytest.mark.world_size(2)
def test_fs_of_the_module(fs_module):
    assert not os.path.exists(__file__)
