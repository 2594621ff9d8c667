"""xdist, and GPUs that its workers share."""

import itertools
import json
from collections import Counter

import pytest

XDIST = ("-p", "xdist.plugin")
SOURCE = """
import pytest, torch, torch.distributed as dist

@pytest.mark.xdist_group("one")
@pytest.mark.parametrize("index", range(3))
def test_store(with_comms, index, worker_id):
    x = torch.tensor([index])
    dist.all_reduce(x)
    assert (x, worker_id[:2]) == (2 * index, "gw")

@pytest.mark.world_size(3)
@pytest.mark.parametrize("index", range(3))
def test_port(index):
    dist.init_process_group("gloo")
    x = torch.tensor([index])
    dist.all_reduce(x)
    assert x == 3 * index

@pytest.mark.xdist_group("one")
def test_fails(with_comms, rank):
    print("said", rank)
    assert rank == 0
"""


@pytest.mark.parametrize(
    "args",
    [
        "-n4 --dist=load",
        "-nauto --maxprocesses=2 --dist=loadgroup --distgpu-start=fresh",
        "-n2 --dist=worksteal",
        "-n1 --dist=loadscope",
        "-n1 --dist=loadfile",
        "-n2 --dist=each",
    ],
)
def test_one_report_for_each_test(make_suite, args):
    run = make_suite(SOURCE).run(*XDIST, *args.split())
    copies = 2 if "each" in args else 1
    assert set(Counter((r["nodeid"], r["when"]) for r in run.reports).values()) == {copies}
    assert Counter(run.statuses.values()) == {"passed": 6, "failed": 1}, run.output
    assert "rank 1 failed at test_it.py:22" in run.output
    assert "said 1" in run.output
    route = "fresh" if "fresh" in args else "fork"
    assert f"distgpu: 7 tests on cpu with gloo, start: {route}" in run.output


# Only the count is made up. Leases, workers and ranks are real, and the tests touch no device.
EIGHT_GPUS = """
import torch
torch.cuda.device_count = lambda: 8
"""
HOLDERS = """
import json, os, time, pytest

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
def test_those_that_fit(): pass
"""


def test_workers_never_hold_the_same_gpu(make_suite):
    suite = make_suite({"conftest.py": EIGHT_GPUS, "test_it.py": HOLDERS})
    suite.env.pop("CUDA_VISIBLE_DEVICES", None)
    run = suite.run(*XDIST, "-n3")
    assert Counter(run.statuses.values()) == {"passed": 15, "skipped": 1}, run.output
    held = map(json.loads, (suite.path / "held").read_text().splitlines())
    for (gpus, began, ended), (others, start, end) in itertools.combinations(held, 2):
        assert ended <= start or end <= began or not set(gpus) & set(others)
