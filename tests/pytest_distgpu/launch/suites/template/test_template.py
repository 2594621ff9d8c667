"""The template learns an import, and is then killed."""

import os
import signal
import sys
import time

import pytest
import torch

STATE = []


def test_unmarked_work_does_not_reach_ranks():
    STATE.append(torch.ones(10_000_000).exp().sum())


@pytest.mark.world_size(1)
def test_imports():
    assert not STATE and "colorsys" in sys.modules
    assert "torch.distributed.rendezvous" in sys.modules
    assert "torch.distributed.elastic.utils.data" not in sys.modules
    import torch.distributed.elastic.utils.data  # noqa: F401


@pytest.mark.world_size(1)
def test_learned():
    assert "torch.distributed.elastic.utils.data" in sys.modules


@pytest.mark.world_size(1)
def test_kills_the_template():
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(60)


def test_after(with_comms):
    assert not STATE
