"""Each test logs the GPUs that it held, and when."""

import json
import os
import time

import pytest


def hold(gpus):
    began = time.monotonic()
    time.sleep(0.05)
    with open("held", "a") as file:
        print(json.dumps([gpus, began, time.monotonic()]), file=file)


@pytest.mark.parametrize("index", range(3))
@pytest.mark.world_size(1)
@pytest.mark.parametrize("n", [pytest.param(n, marks=pytest.mark.gpu(n)) for n in (1, 5, 3, 8)])
def test_ranks(n, index):
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    assert len(set(visible)) == n
    hold(visible)


@pytest.mark.gpu(1)
def test_in_the_worker():
    assert "RANK" not in os.environ
    hold(list("01234567"))


@pytest.mark.skipif("os.environ.get('CUDA_VISIBLE_DEVICES') == ''")  # not judged again in the rank
@pytest.mark.world_size(1, device="cpu")
def test_on_cpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.gpu
@pytest.mark.world_size(2, 9)
def test_those_that_fit():
    pass
