"""Nothing is left behind, however pytest ends."""

import contextlib
import json
import os
import signal

import psutil
import pytest

FAMILY = """
import os, subprocess, sys, time, pytest, torch.distributed as dist

def family():
    child = subprocess.Popen(["sleep", "600"])
    loner = subprocess.Popen(["sleep", "600"], start_new_session=True)
    return [os.getppid(), os.getpid(), child.pid, loner.pid]

def test_ends(with_comms):
    with open("ended", "a") as file:
        print(*family()[1:], file=file)
    dist.barrier()
    assert with_comms.rank == 0

def test_hangs(with_comms):
    found = [None, None]
    dist.all_gather_object(found, family())
    if with_comms.rank == 0:
        with open("pids", "w") as fifo:
            print(*found[0], *found[1], file=fifo)
    time.sleep(600)
"""


def survivors(pids):
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(pid)))
    alive = []
    # An orphan may stay a zombie, where process 1 reaps nothing.
    for _ in range(200):
        alive = []
        for process in psutil.wait_procs(processes, timeout=0.1)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                alive += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        if not alive:
            break
    for process in alive:
        process.kill()
    return alive


@pytest.mark.parametrize(
    "number, args",
    [
        (signal.SIGINT, ()),
        (signal.SIGTERM, ()),
        (signal.SIGKILL, ()),
        (signal.SIGKILL, ("--distgpu-start=fresh",)),
    ],
)
def test_a_signal_to_pytest(make_suite, tmp_path, number, args):
    suite = make_suite(FAMILY)
    os.mkfifo(suite.path / "pids")
    process = suite.start(
        *args,
        f"--basetemp={suite.path / 'base'}",
        env={"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    pids = (suite.path / "pids").read_text().split()
    assert survivors((suite.path / "ended").read_text().split()) == []
    (directory,) = tmp_path.glob("distgpu-*")
    assert directory.stat().st_mode & 0o777 == 0o700
    process.send_signal(number)
    run = suite.finish(process)
    assert run.code == (pytest.ExitCode.INTERRUPTED if number == signal.SIGINT else -number)
    assert survivors(pids) == []
    assert list(tmp_path.glob("distgpu-*")) == []


def test_a_killed_worker_takes_its_ranks_with_it(make_suite):
    suite = make_suite(FAMILY + "\ndef test_after(with_comms): pass")
    os.mkfifo(suite.path / "pids")
    process = suite.start("-p", "xdist.plugin", "-n1", "-k", "not ends")
    pids = (suite.path / "pids").read_text().split()
    psutil.Process(int(pids[0])).parent().kill()
    assert survivors(pids) == []
    run = suite.finish(process)
    assert "crashed while running" in run["test_hangs"].text
    assert run["test_after"].status == "passed"


def test_descriptors_files_and_processes_stay_flat(make_suite):
    suite = make_suite("""
        import pytest

        @pytest.mark.parametrize("index", range(60))
        def test(with_comms, index):
            assert index % 10 or with_comms.rank
    """).write(
        {
            "conftest.py": """
                import json, psutil

                def pytest_runtest_logfinish():
                    me = psutil.Process()
                    (template,) = me.children()
                    counts = [me.num_fds(), template.num_fds(), len(template.children())]
                    print(json.dumps(counts), file=open("counts", "a"))
            """
        }
    )
    assert len(suite.run().tests) == 60
    counts = [json.loads(line) for line in (suite.path / "counts").read_text().splitlines()]
    # The least of several, since the next test's ranks are being forked meanwhile.
    early, late = (
        [min(column) for column in zip(*part, strict=True)]
        for part in (counts[:20], counts[-21:-1])
    )
    assert late == early
