"""Each way of getting ranks sees the GPUs, whatever the start route."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import run, run_script

GPUS_ON_IMPORT = torch.cuda.device_count()


def total(comms):
    dist.all_reduce(x := torch.ones(1, device=comms.device))
    return x


@pytest.mark.gpu
@pytest.mark.world_size(2)
def test_ranks(with_comms):
    assert (GPUS_ON_IMPORT, total(with_comms).item()) == (2, 2)


@pytest.mark.gpu(3)
def test_too_few():
    raise AssertionError


@pytest.mark.world_size(4, nodes=2, backend="nccl")
def test_nodes(with_comms):
    assert (with_comms.device.index, total(with_comms).item()) == (with_comms.rank % 2, 4)


def test_run():
    results = run(total, world_size=2, backend="nccl")
    assert [(x.get_device(), x.item()) for x in results] == [(0, 2), (1, 2)]


def test_script():
    outputs = run_script(Path(__file__).with_name("script.py"), world_size=2, backend="nccl")
    assert [each.stdout for each in outputs] == [f"tensor(2., device='cuda:{i}')\n" for i in (0, 1)]


def test_spawned_process():
    process = torch.multiprocessing.get_context("spawn").Process(
        target=torch.cuda.set_device, args=(1,)
    )
    process.start()
    process.join()
    assert process.exitcode == 0


def test_real_gpus_are_not_leased():
    leases = Path(os.environ["DISTGPU_LEASE_DIR"])
    assert not list(leases.glob("*gpu*"))
