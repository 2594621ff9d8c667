"""Real processes and real locks over eight devices. Every step waits for the one before it."""

import json
import os
import select
import shutil
import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import filelock
import pytest

from pytest_distgpu._core.errors import BadInput
from pytest_distgpu._launch.devices import lease_table, leases
from pytest_distgpu._launch.devices.lease_queue import MAX_OVERTAKES
from pytest_distgpu._launch.devices.leases import inherited_variables, lease

KEYS = tuple("01234567")

CLIENT = """
import contextlib, json, os, random, signal, sys
from pytest_distgpu._launch.devices import leases

leases.FIRST_NOTICE = 0
held = contextlib.ExitStack()

def say(value):
    print(json.dumps(value), flush=True)

def take(count, keys):
    waiting = lambda text: say("waiting")
    return "".join(held.enter_context(leases.lease("gpu", keys, count, sys.argv[1], waiting)))

def release():
    held.close()

def never_look_again():
    leases._LOOK_AGAIN = 3600

def fork(unwind):
    read, write = os.pipe()
    if pid := os.fork():
        os.read(read, 1)
        return pid
    if unwind:
        held.close()
    os.write(write, b".")
    signal.alarm(120)  # in case nobody is left to end it
    signal.pause()

def churn(seed, directory):
    choose = random.Random(seed).choice
    for _ in range(60):
        count = choose([1, 1, 2, 4, 6])
        keys = choose(["01234567", "765432", "012345"])
        with leases.lease("gpu", keys, count, "churn", len) as taken:
            assert len(set(taken) & set(keys)) == count
            for key in taken:
                os.mkdir(f"{directory}/{key}")  # fails if someone else has the key
            os.sched_yield()
            for key in taken:
                os.rmdir(f"{directory}/{key}")
    return "done"

for line in sys.stdin:
    name, *arguments = json.loads(line)
    say(globals()[name](*arguments))
"""


class Client:
    def __init__(self, name, env):
        self.process = subprocess.Popen(
            [sys.executable, "-c", CLIENT, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=env,
            start_new_session=True,
        )

    def send(self, *command):
        self.process.stdin.write(json.dumps(command).encode() + b"\n")

    def answer(self):
        assert select.select([self.process.stdout], [], [], 60)[0], "the client is stuck"
        return json.loads(self.process.stdout.readline())

    def call(self, *command):
        self.send(*command)
        return self.answer()

    def take(self, count, keys=KEYS):
        return self.call("take", count, keys)

    def release(self):
        assert self.call("release") is None

    def kill(self):
        self.process.kill()
        os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)  # left as a zombie


class WouldWait(Exception):
    pass


def refuse_to_wait(text):
    raise WouldWait(text)


def at_once(count, keys=KEYS, pool="gpu", **options):
    return lease(pool, keys, count, "test_here", refuse_to_wait, **options)


def available(count, pool="gpu"):
    try:
        with at_once(count, pool=pool) as taken:
            return "".join(taken)
    except WouldWait:
        return None


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTGPU_LEASE_DIR", str(tmp_path / "lease dir é"))
    monkeypatch.setattr(leases, "FIRST_NOTICE", 0)
    return tmp_path / "lease dir é"


@pytest.fixture
def clients():
    started = []

    def start(*names, env=None):
        started.extend(Client(name, env) for name in names)
        return started[-len(names) :]

    yield start
    for client in started:
        with client.process:
            os.killpg(client.process.pid, signal.SIGKILL)


def test_no_device_is_ever_held_twice(clients, tmp_path, directory):
    crowd = clients(*"abcde")
    for client in crowd:
        client.release()  # all have started before any begins
    for seed, client in enumerate(crowd):
        client.send("churn", seed, str(tmp_path))
    assert [client.answer() for client in crowd] == ["done"] * 5
    assert not list(directory.glob("gpu/*.ticket"))


def test_all_or_none_and_a_release_wakes_the_waiter(clients):
    a, b = clients("a", "b")
    b.call("never_look_again")
    assert a.take(6) == "012345"
    assert b.take(4) == "waiting"
    assert available(2) == "67"
    a.release()
    assert b.answer() == "0123"
    assert available(5) is None
    assert available(8, pool="cpu") == "01234567"


def test_runs_that_see_different_devices(clients):
    a, b = clients("a", "b")
    assert a.take(2, "321") == "32"
    assert b.take(2, "234") == "waiting"
    assert available(6) == "014567"
    a.release()
    assert b.answer() == "23"


def test_a_killed_holder_frees_its_devices_although_its_child_lives(clients):
    a, b = clients("a", "b")
    a.take(8)
    child = a.call("fork", False)
    assert b.take(8) == "waiting"
    a.kill()
    assert b.answer() == "01234567"
    os.kill(child, 0)


def test_a_forked_child_cannot_release_its_parents_devices(clients):
    (a,) = clients("a")
    a.take(8)
    a.call("fork", True)
    assert available(1) is None


@pytest.mark.parametrize("ending", ["is served", "is killed"])
def test_small_requests_overtake_a_large_one_only_so_often(clients, ending):
    holder, large = clients("holder", "large")
    holder.take(5)
    assert large.take(4) == "waiting"
    assert [available(1) for _ in range(MAX_OVERTAKES + 1)] == ["5"] * MAX_OVERTAKES + [None]
    with at_once(1, ["elsewhere"]) as taken:
        assert taken == ("elsewhere",)
    if ending == "is served":
        holder.release()
        assert large.answer() == "0123"
        assert available(4) == "4567"
    else:
        large.kill()
        assert available(3) == "567"


def test_a_long_wait_says_who_holds_what(clients):
    a, b = clients("test_a.py::test_é", "test_b")
    a.take(3)
    b.take(8)
    with pytest.raises(WouldWait) as caught, at_once(6):
        pass
    first, holder, waiter = str(caught.value).splitlines()
    assert first == "test_here has waited 0 s for 6 of 8 GPUs:"
    assert holder.startswith(f"  test_a.py::test_é (pid {a.process.pid}) holds 0, 1, 2 (")
    assert waiter.startswith(f"  test_b (pid {b.process.pid}) waits for 8 (")


def test_notices_come_after_ten_seconds_and_then_each_minute(clients, monkeypatch):
    (a,) = clients("a")
    a.take(8)
    seconds, told = iter(range(1000)), []
    monkeypatch.setattr(leases, "FIRST_NOTICE", 10)
    monkeypatch.setattr(leases, "_LOOK_AGAIN", 0)
    monkeypatch.setattr(leases, "time", SimpleNamespace(monotonic=seconds.__next__, time=float))

    def tell(text):
        told.append(text.split()[3])
        if len(told) == 3:
            a.release()

    with lease("gpu", KEYS, 1, "patient", tell):
        assert told == ["10", "70", "130"]


def test_nothing_is_given_out_while_the_table_is_locked(directory):
    assert available(1)
    stuck = pytest.raises(WouldWait, match="a process keeps the lock in")
    with filelock.FileLock(directory / "gpu" / "lock"), stuck, at_once(1):
        pass


def test_a_lost_table_gives_no_device_away(clients, directory):
    a, b = clients("a", "b")
    table = directory / "gpu" / "table.json"
    for damage in (b"", b"\xff{", b"[1]", b'{"x": 1}', b"[" * 100_000, "field", "removed"):
        assert a.take(8) == "01234567"
        assert b.take(2) == "waiting"
        with filelock.FileLock(directory / "gpu" / "lock"):
            if damage == "removed":
                table.unlink()
            elif damage == "field":
                table.write_text(table.read_text().replace('"count": 8', '"count": "8"'))
            else:
                table.write_bytes(damage)
        assert available(1) is None
        b.send("release")
        a.release()
        assert (b.answer(), b.answer()) == ("01", None)
    assert table.stat().st_size < 10_000


def test_a_waiter_survives_the_removal_of_the_directory(clients, directory):
    (a,) = clients("a")
    a.take(8)
    with lease("gpu", KEYS, 1, "waiter", lambda text: shutil.rmtree(directory)) as taken:
        assert taken == ("0",)
    a.release()


def test_threads_exclude_each_other():
    waiting = threading.Event()

    def other():
        assert inherited_variables() == {}
        with lease("gpu", KEYS, 4, "other", lambda text: waiting.set()) as taken:
            return taken

    with ThreadPoolExecutor() as pool:
        with at_once(5):
            assert pool.submit(available, 3).result() == "567"
            future = pool.submit(other)
            assert waiting.wait(60)
            assert not future.done()
        assert future.result(60) == tuple("0123")


def test_a_lease_for_all_threads_serves_them():
    with ThreadPoolExecutor() as pool, at_once(8, for_all_threads=True):
        assert pool.submit(available, 2).result() == "01"


def test_a_nested_lease_is_served_from_the_outer_one(monkeypatch):
    with at_once(2, "45"):
        monkeypatch.delenv("DISTGPU_HELD_GPU")  # as a test that clears the environment does
        assert (available(1), available(2)) == ("4", "45")
        with pytest.raises(BadInput, match=r"can use 2: mark that test gpu\(3\)"):
            available(3)
        monkeypatch.undo()
    assert "DISTGPU_HELD_GPU" not in os.environ


def test_cpu_slots_never_block_or_fail_nested_work():
    with at_once(1, pool="cpu"):
        assert available(4, pool="cpu") == "0"
    with ThreadPoolExecutor() as pool, at_once(8, pool="cpu"):

        def with_gpus():
            with at_once(1):
                return available(1, pool="cpu")

        assert pool.submit(with_gpus).result() == ""


@pytest.mark.parametrize("through", ["os.environ", "inherited_variables"])
def test_a_descendant_is_served_from_the_holder_while_it_holds(clients, through):
    before = dict(os.environ)
    with at_once(2, "45"):
        env = None if through == "os.environ" else before | inherited_variables()
        (child,) = clients("child", env=env)
        assert child.take(2) == "45"
        child.release()
    assert child.take(3) == "012"
    assert available(6) is None
    assert dict(os.environ) == before


def test_an_error_leaves_nothing_behind(directory):
    assert available(8)
    descriptors = os.listdir("/dev/fd")
    with pytest.raises(KeyboardInterrupt), at_once(8):
        raise KeyboardInterrupt
    assert os.listdir("/dev/fd") == descriptors
    assert not list(directory.glob("gpu/*.ticket"))
    assert available(8)


def test_an_impossible_request_is_refused():
    with pytest.raises(BadInput, match="asks for 2 of 1 GPUs"), at_once(2, "00"):
        pass


def test_the_default_directory_is_per_user_and_ignores_tmpdir(monkeypatch, tmp_path):
    monkeypatch.delenv("DISTGPU_LEASE_DIR")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert lease_table.root() == f"/tmp/pytest-distgpu-leases-{os.geteuid()}"


def test_the_directory_must_be_private(directory, monkeypatch):
    assert available(1)
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    directory.chmod(0o777)
    with pytest.raises(BadInput, match="written by other users: set DISTGPU_LEASE_DIR"):
        available(1)
    directory.chmod(0o700)
    with monkeypatch.context() as patch:
        patch.setattr(lease_table.os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(BadInput, match="belongs to another user"):
            available(1)
    shutil.rmtree(directory)
    directory.touch()
    with pytest.raises(BadInput, match="is not a directory"):
        available(1)
