"""Which states a recorded run yields, however the files were written."""

import mmap
import os
import shutil
import signal
import stat
import subprocess
import threading
import time

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import RankFailure, run
from pytest_distgpu._resume import crash_points, recording, report, seccomp
from pytest_distgpu._resume.job import DIRECTORY, ResumableJob
from pytest_distgpu._resume.recording import Recorder, Writer
from pytest_distgpu._resume.states import Scanner


@pytest.fixture
def record(tmp_path):
    run(lambda comms: None, world_size=1, device="cpu")  # forks the template, before any thread

    def record(train, size=1, slow=None):
        job = ResumableJob(train, (), {"device": "cpu"}, str(tmp_path.resolve()))
        job.empty_state()
        recorder = Recorder(job.root, Scanner(job.root), size, slow)
        job.run(size, recorder)
        recorder.finish()
        return list(crash_points.timeline(recorder.changes))

    return record


def files(point):
    entries = (entry for entry in point.state if entry.kind == stat.S_IFREG)
    return {os.path.relpath(entry.path, DIRECTORY): entry.content for entry in entries}


def events(points):
    return [report.crash(point).partition("a crash ")[2].partition(" at ")[0] for point in points]


def test_every_kind_of_change_is_seen_and_named(record):
    def train(comms, directory):
        (directory / "a").mkdir()
        (directory / "a").mkdir(exist_ok=True)
        with open(directory / "a" / "f", "wb", buffering=0) as file:
            file.write(b"abcd")
            os.pwrite(file.fileno(), b"XY", 1)
            file.truncate(3)
        os.link(directory / "a" / "f", directory / "g")
        os.symlink("g", directory / "s")
        os.rename(directory / "a", directory / "b")
        os.truncate(directory / "g", 0)
        shutil.rmtree(directory / "b")
        os.rename(directory, directory.with_name("old"))

    points = record(train)
    assert [event.replace("rank 0 ", "") for event in events(points)] == [
        "after created 'a'",
        "after created 'a/f'",
        *["while was writing 'a/f'", "after wrote to 'a/f'"] * 2,
        "after changed 'a/f'",
        "after created 'g'",
        "after created 's'",
        "after renamed 'a' to 'b'",
        "after emptied 'b/f'",
        "after removed 'b/f'",
        "after removed 'b'",
        "after renamed its directory to '../old'",
    ]
    contents = [files(point)["a/f"] for point in points[1:7]]
    assert contents == [b"", b"ab", b"abcd", b"aXcd", b"aXYd", b"aXY"]


def save_from_cpp(path):
    torch.save(torch.arange(10_000), path)


def save_from_rust(path):
    from safetensors.torch import save_file

    save_file({"values": torch.arange(10_000)}, path)


def save_from_another_program(path):
    subprocess.run(["sh", "-c", 'cat "$0" > "$1"', torch.__file__, path], check=True)


def save_by_a_copy(path):
    shutil.copyfile(torch.__file__, path)


@pytest.mark.parametrize(
    "save", [save_from_cpp, save_from_rust, save_from_another_program, save_by_a_copy]
)
def test_writes_that_python_does_not_make_are_seen(record, save):
    points = record(lambda comms, directory: save(directory / "file"))
    whole = files(points[-1])["file"]
    contents = [content for point in points for content in files(point).values()]
    assert b"" in contents
    assert any(point.torn for point in points)
    assert any(content[:8] == whole[:8] and content != whole for content in contents)
    if save is save_from_another_program:
        assert {point.change.cause.writer for point in points} == {Writer(0, background=True)}
    else:
        assert all(save.__name__ in report.crash(point) for point in points)


def test_what_went_through_a_memory_map_is_there_before_the_marker(record):
    def train(comms, directory):
        with open(directory / "data", "w+b") as file:
            file.truncate(4)
            with mmap.mmap(file.fileno(), 4) as memory:
                memory[:] = b"full"
        (directory / "DONE").touch()

    assert files(record(train)[-1]) == {"data": b"full", "DONE": b""}


WRITERS = [Writer(rank, background) for rank in (0, 1) for background in (False, True)]


@pytest.mark.parametrize("slow", WRITERS)
def test_the_slow_writer_goes_last_as_far_as_barriers_and_joins_allow(record, slow):
    def train(comms, directory):
        for turn in "ab":
            thread = threading.Thread(target=(directory / f"{turn}{comms.rank}thread").touch)
            thread.start()
            (directory / f"{turn}{comms.rank}main").touch()
            thread.join()
            dist.barrier()

    points = record(train, size=2, slow=slow)
    others = [writer for writer in WRITERS if writer != slow]
    assert [point.change.cause.writer for point in points] == [*others, slow] * 2
    assert [len(files(point)) for point in points] == list(range(1, 9))
    assert all(name.startswith("a") for name in files(points[3]))


def test_a_slow_thread_goes_last_although_it_writes_with_the_gil(record):
    def train(comms, directory):
        thread = threading.Thread(target=torch.save, args=(1, directory / "thread"))
        thread.start()
        for _ in range(1_000_000):  # long enough for the thread to take the GIL
            pass
        (directory / "main").touch()
        thread.join()

    assert files(record(train, slow=Writer(0, background=True))[0]) == {"main": b""}


def test_a_thread_that_never_sleeps_does_not_stop_the_recording(record, monkeypatch):
    def train(comms, directory):
        while comms.rank == 1 and not (directory / "3").exists():
            time.monotonic()
        for number in range(4 if comms.rank == 0 else 0):
            (directory / "new").write_bytes(bytes(100_000))
            os.rename(directory / "new", directory / str(number))

    monkeypatch.setattr(recording, "_MOST_PATIENCE", 0.05)
    points = record(train, size=2)
    assert sorted(files(points[-1])) == ["0", "1", "2", "3"]
    renamed = [data for point in points for name, data in files(point).items() if name != "new"]
    assert set(map(len, renamed)) == {100_000}


def test_a_signal_does_not_fail_a_call_that_is_held(record):
    def train(comms, directory):
        signal.signal(signal.SIGUSR1, lambda *_: None)
        main = threading.get_ident()

        def pester():
            for _ in range(50):
                signal.pthread_kill(main, signal.SIGUSR1)
                sum(range(20_000))  # while this thread runs, the call stays held

        thread = threading.Thread(target=pester)
        thread.start()
        (directory / "made").mkdir()
        thread.join()

    assert len(record(train)) == 1


def test_a_rank_that_dies_while_another_is_held_fails_as_usual(record):
    def train(comms, directory):
        if comms.rank == 0:
            (directory / "file").touch()
            os._exit(3)
        (directory / "other").touch()
        dist.barrier()

    with pytest.raises(RankFailure) as caught:
        record(train, size=2)
    assert caught.value.rank == 0


def test_a_kernel_that_gives_no_listener_is_named():
    def twice(comms):  # a process has at most one, so this is how it goes in some sandboxes
        seccomp.stop_at((), exempt=0)
        seccomp.stop_at((), exempt=0)

    with pytest.raises(RankFailure, match=r"needs Linux 5\.7.*refused a seccomp listener"):
        run(twice, world_size=1, device="cpu")
