"""A save that fails or is killed leaves the previous checkpoint whole."""

import fcntl
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
from torch import nn

from fsdp_lite import load_checkpoint, save_checkpoint
from pytest_distgpu import RankFailure, run

FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


def filled(value):
    model = nn.Linear(3, 3)
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def value_in(path):
    model = filled(-1)
    load_checkpoint(path, model)
    (value,) = {*model.weight.flatten().tolist(), *model.bias.tolist()}
    return value


def die_at(count, path):
    """SIGKILL just before this process's `count`-th use of a file under `path`."""
    uses = itertools.count()

    def hook(event, arguments):
        if event in FILE_EVENTS and str(path) in str(arguments[0]) and next(uses) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


@pytest.mark.world_size(1, device="cpu")  # for a process that is safe to fork
@pytest.mark.cpu_suffices
def test_a_kill_before_any_file_operation_leaves_the_old_or_the_new(tmp_path):
    def save(count):
        die_at(count, tmp_path)
        save_checkpoint(tmp_path, filled(2))

    survivors = []
    for count in itertools.count():
        save_checkpoint(tmp_path, filled(1))
        assert len(list(tmp_path.iterdir())) == 3  # what the kill left is gone
        process = multiprocessing.get_context("fork").Process(target=save, args=(count,))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        survivors.append(value_in(tmp_path))
    assert survivors == sorted(survivors)
    assert set(survivors) == {1, 2}


@pytest.mark.world_size(1, device="cpu")
def test_a_killed_first_save_leaves_a_first_run_or_the_checkpoint(tmp_path):
    def save(count, path):
        die_at(count, path)
        save_checkpoint(path, filled(1))

    found = []
    for count in itertools.count():
        path = tmp_path / str(count)
        process = multiprocessing.get_context("fork").Process(target=save, args=(count, path))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        found.append(load_checkpoint(path, filled(0), missing_ok=True))
        save_checkpoint(path, filled(2))
        assert len(list(path.iterdir())) == 3
    assert found == sorted(found)
    assert set(found) == {False, True}


def move_with_a_star(old, new):
    new.mkdir(exist_ok=True)
    for child in old.glob("[!.]*"):
        child.replace(new / child.name)


def data_in(path):
    return {file: file.read_bytes() for file in path.glob("*/*")}


def test_a_checkpoint_that_was_moved_without_its_hidden_files_loads(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    save_checkpoint(old, filled(1))
    move_with_a_star(old, new)
    assert value_in(new) == 1
    with pytest.raises(ValueError, match=r"damaged.*its data directory .* is not"):
        load_checkpoint(old, filled(0), missing_ok=True)
    save_checkpoint(new, filled(2))
    assert len(list(new.iterdir())) == 3

    displaced = data_in(new)
    save_checkpoint(old, filled(3))
    move_with_a_star(old, new)  # beside a .metadata that names another one
    assert value_in(new) == 3
    save_checkpoint(new, filled(4))
    assert displaced.items() < data_in(new).items()


def test_version_1_survives_a_move_that_parts_it_from_its_only_index(tmp_path, caplog):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(Path(__file__).with_name("version_1"), old)
    index = (old / ".metadata").read_bytes()
    move_with_a_star(old, new)
    trained = data_in(new)
    with pytest.raises(ValueError, match=r"damaged.*neither.*with its hidden files"):
        load_checkpoint(new, filled(0), missing_ok=True)
    for path in (new, new, old, old):
        save_checkpoint(path, filled(1))
    assert trained.items() < data_in(new).items()
    assert [file.read_bytes() for file in old.glob("before-*.index")] == [index]
    assert caplog.text.count("this save keeps what is left") == 2


def test_a_save_replaces_version_1(tmp_path):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    save_checkpoint(tmp_path, filled(1))
    assert value_in(tmp_path) == 1
    assert len(list(tmp_path.iterdir())) == 3


def test_a_rank_that_is_killed_while_it_writes(kit, tmp_path):
    def save(comms, steps, victim):
        job = kit.Job().train(range(steps))
        if comms.rank == victim:
            die_at(1, tmp_path)  # its file is written, and not yet reported
        save_checkpoint(tmp_path, job.model, job.optimizer)
        return job.weights()

    weights, _ = run(save, world_size=2, args=(1, None))
    with pytest.raises(RankFailure, match="SIGKILL"):
        run(save, world_size=2, args=(2, 1))
    job = kit.Job("plain", seed=1)
    load_checkpoint(tmp_path, job.model, job.optimizer)
    kit.assert_identical(job.weights(), weights)


def test_a_full_disk_on_one_rank_fails_all_and_leaves_nothing_behind(with_comms, kit, tmp_path):
    job = kit.Job(width=400)
    save_checkpoint(tmp_path, job.model)
    weights, files = job.weights(), set(tmp_path.rglob("*"))
    job.train([0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if with_comms.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    with pytest.raises(OSError, match=r"File too large.*on rank 1"):
        save_checkpoint(tmp_path, job.model)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    load_checkpoint(tmp_path, job.model)
    kit.assert_identical(job.weights(), weights)
    assert set(tmp_path.rglob("*")) == files


def test_other_files_are_never_touched(tmp_path):
    lookalike = tmp_path / f"fsdp-lite-{'0' * 16}"
    others = [tmp_path / "scheduler.pt", tmp_path / "data" / "__0_0.distcp", lookalike / "notes"]
    for file in others:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    (tmp_path / f"fsdp-lite-{'1' * 16}").symlink_to(tmp_path / "data")
    for value in (1, 2):
        save_checkpoint(tmp_path, filled(value))
    with pytest.raises(FileExistsError, match="is a file"):
        save_checkpoint(others[0], filled(3))
    assert value_in(tmp_path) == 2
    assert [file.read_text() for file in others] == ["mine"] * 3


def test_a_checkpoint_can_be_moved_linked_and_the_working_directory(tmp_path, monkeypatch):
    save_checkpoint(tmp_path / "first", filled(1))
    (tmp_path / "first").rename(tmp_path / "moved")
    (tmp_path / "latest").symlink_to("moved")
    assert value_in(tmp_path / "latest") == 1
    save_checkpoint(tmp_path / "latest", filled(2))
    assert (tmp_path / "latest").is_symlink()
    monkeypatch.chdir(tmp_path / "moved")
    assert value_in(".") == 2
    save_checkpoint(".", filled(3))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert value_in("~/moved/") == 3


def test_two_jobs_cannot_save_to_one_path_at_once(tmp_path):
    save_checkpoint(tmp_path, filled(1))
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    with pytest.raises(RuntimeError, match="Another job is saving"):
        save_checkpoint(tmp_path, filled(2))
    os.close(descriptor)
    assert value_in(tmp_path) == 1
