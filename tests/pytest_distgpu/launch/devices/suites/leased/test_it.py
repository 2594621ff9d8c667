import glob
import os

import pytest


def tickets():
    return glob.glob(f"{os.environ['DISTGPU_LEASE_DIR']}/gpu/*.ticket")


@pytest.mark.world_size(2)
@pytest.mark.parametrize("turn", ["first", "second"])
def test_kept(turn, rank):
    with open(f"{turn}-{rank}", "w") as file:
        print(os.getpid(), tickets(), file=file)


@pytest.mark.world_size(1)
def test_other_size():
    assert os.environ["CUDA_VISIBLE_DEVICES"] in ("0", "1")


def test_plain():
    assert tickets() == []


@pytest.mark.world_size(2)
def test_nccl_variables():
    assert (os.environ["NCCL_SOCKET_IFNAME"], os.environ["NCCL_DEBUG"]) == ("lo", "WARN")
    assert "NCCL_HOSTID" not in os.environ


@pytest.mark.gpu(2)
def test_gate():
    assert len(tickets()) == 1


@pytest.mark.gpu
@pytest.mark.world_size(3)
def test_shared(rank):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert os.environ["NCCL_HOSTID"] == f"distgpu-rank-{rank}"
