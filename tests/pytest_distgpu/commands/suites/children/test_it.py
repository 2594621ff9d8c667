"""Jobs of forked ranks. The tests run in this order."""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import programs
import psutil
import pytest
import torch
from programs import finish, start

FAULTS = ["mismatch", "deadlock", "deserter", "both_send_first", "no_wait", "stream_race"]
kept = {}


def await_lingering(count):
    while len(pids := list(Path().glob("pid-*"))) < count:
        time.sleep(0.01)
    for file in pids:
        file.unlink()
    return [psutil.Process(int(file.name[4:])) for file in pids]


def are_alive(processes):
    return [p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes]


@pytest.mark.parametrize("name", [*FAULTS, "unsupported"])
def test_program(name):
    finish(start(getattr(programs, name)))


def test_jobs_in_turn_and_at_once():
    def other(rank):
        torch.distributed.all_reduce(torch.ones(7, device="cuda"))

    assert finish(start(programs.sound)) == [0, 0]
    assert finish(start(programs.sound) + start(other)) == [0] * 4


def test_one_of_two_jobs_is_wrong():
    sound, wrong = start(programs.sound), start(programs.mismatch)
    print("the sound job ended with", finish(sound))
    finish(wrong)


def test_a_second_group_in_the_same_processes():
    def again(rank):
        programs.sound(rank)
        torch.distributed.destroy_process_group()
        torch.distributed.init_process_group("nccl", second, rank=1 - rank, world_size=2)
        programs.mismatch(rank)

    second = f"file://{programs.new_store()}"
    finish(start(again))


@pytest.mark.parametrize("name", ["own_error", "exits_with_an_error"])
def test_an_expected_failure(name):
    assert 0 not in finish(start(getattr(programs, name)))


@pytest.mark.xfail(strict=True)
def test_xfail():
    finish(start(programs.mismatch))


@pytest.mark.world_size(1, strict=False)
@pytest.mark.gpu(2)
def test_not_strict():
    assert finish(start(programs.stream_race)) == [0, 0]


def test_a_race_with_no_group():
    process = multiprocessing.get_context("fork").Process(target=programs.stream_race)
    process.start()
    assert finish([process]) == [0]


@pytest.mark.world_size(1)
@pytest.mark.gpu(2)
def test_a_job_of_a_rank():
    finish(start(programs.mismatch))


def test_leaves_a_job():
    start(programs.lingers)
    kept["left"] = await_lingering(2)


def test_which_has_ended():
    assert are_alive(kept["left"]) == [False, False]


class TestWiderFixture:
    @pytest.fixture(scope="class")
    @staticmethod
    def job():
        start(programs.lingers)
        kept["fixture"] = await_lingering(2)

    @pytest.mark.parametrize("turn", [1, 2])
    def test_keeps_its_job(self, job, turn):
        assert are_alive(kept["fixture"]) == [True, True]


def test_until_it_ends():
    assert are_alive(kept["fixture"]) == [False, False]


def run_in_pool(pool, program):
    store = programs.new_store()
    pool.starmap(programs.as_rank, [(rank, program, store) for rank in (0, 1)], chunksize=1)


def test_starts_a_pool():
    kept["pool"] = multiprocessing.get_context("fork").Pool(2)
    run_in_pool(kept["pool"], programs.sound)


def test_waits_for_that_pool_for_ever():
    run_in_pool(kept["pool"], programs.deadlock)


def test_nvidia_smi():
    listed = subprocess.check_output("nvidia-smi -L", shell=True, text=True).splitlines()
    assert listed[3] == f"GPU 3: Simulated GPU (UUID: {torch.cuda._raw_device_uuid_nvml()[3]})"


def test_nvml():
    def read():
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(uuid[:9] for uuid in (uuids[2], uuids[0]))
        assert torch.cuda.device_count() == 2
        assert f"GPU-{torch.cuda.get_device_properties(0).uuid}" == uuids[2]
        held = torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
        assert [torch.cuda.device_memory_used(gpu) for gpu in (0, 1)] == [held.nbytes, 0]
        assert torch.cuda.list_gpu_processes().startswith(f"GPU:2\nprocess {os.getpid():>10}")
        assert (torch.cuda.utilization(), torch.cuda.memory_usage()) == (0, 0)
        assert (torch.cuda.temperature(), torch.cuda.power_draw()) == (30, 70_000)
        assert torch.cuda.clock_rate() == 1980

    uuids = torch.cuda._raw_device_uuid_nvml()
    process = multiprocessing.get_context("fork").Process(target=read)
    process.start()
    assert finish([process]) == [0]


def test_an_environment_built_from_nothing():
    command = ["nvidia-smi", "--query-gpu=count", "--format=csv,noheader", "-i", "0"]
    assert subprocess.check_output(command, env={"PATH": os.environ["PATH"]}) == b"4\n"


def test_an_environment_of_bytes():
    assert b"GPU 3" in subprocess.check_output(["nvidia-smi", "-L"], env=os.environb)


def test_a_spawned_process_can_decline(monkeypatch):
    monkeypatch.setenv("DISTGPU_SIMULATION", "")
    code = "import os; assert not os.environ['DISTGPU_SIMULATION']"
    process = multiprocessing.get_context("spawn").Process(target=exec, args=(code,))
    process.start()
    assert finish([process]) == [0]


@pytest.mark.parametrize("declines", [False, True])
def test_a_python_without_the_plugin(declines, monkeypatch):
    if declines:
        monkeypatch.setenv("DISTGPU_SIMULATION", "")
    end_of_import_torch = """
from importlib.metadata import entry_points
for entry in entry_points(group="torch.backends"):
    entry.load()()"""
    subprocess.run([sys.executable, "-S", "-c", end_of_import_torch], check=True)


@pytest.mark.gpu(1, gpu_memory="2GiB")
def test_children_have_the_memory_of_the_test():
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader", "-i", "0"]
    assert subprocess.check_output(command) == b"2048 MiB\n"


def test_this_process_is_a_rank_too():
    store = programs.new_store()
    child = start(programs.mismatch, [1], store)
    try:
        programs.as_rank(0, programs.mismatch, store)
    finally:
        finish(child)
