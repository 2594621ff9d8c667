"""Every kind of fault, in each rank and phase, against each thing that the peer may be doing."""

import itertools
import random

import pytest

SOURCE = """
import atexit, ctypes, os, signal, sys, time
import pytest, torch, torch.distributed as dist

class Odd(BaseException):
    def __str__(self):
        raise RuntimeError("no text")

def fault(kind):
    if kind == "assert": assert 1 == 2  # fault
    if kind == "fail": pytest.fail("told to")
    if kind == "odd": raise Odd()
    if kind == "interrupt": raise KeyboardInterrupt
    if kind == "pytest_exit": pytest.exit("told to")
    if kind == "sys_exit": sys.exit(0)
    if kind == "os_exit_0": os._exit(0)
    if kind == "os_exit_3": os._exit(3)
    if kind == "segv": ctypes.string_at(0)
    if kind == "abort": os.abort()
    if kind == "term": os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)
    if kind == "kill": os.kill(os.getpid(), signal.SIGKILL)
    if kind == "skip": pytest.skip("not today")
    if kind == "hang": time.sleep(600)
    if kind == "hang_in_c": ctypes.PyDLL(None).sleep(600)

def act(case, rank, phase):
    kind, culprit, when, peer = case
    if when != phase:
        return
    dist.barrier()
    if rank == culprit:
        fault(kind)
    elif peer == "waits":
        dist.all_reduce(torch.ones(1))
    elif peer == "sleeps":
        time.sleep(600)
    elif peer == "spins":
        while True: pass

@pytest.fixture
def around(with_comms, rank, case):
    act(case, rank, "setup")
    yield
    act(case, rank, "teardown")

def timeout(case):
    return pytest.mark.world_size(2, timeout=2 if "hang" in case[0] else 120)

@pytest.mark.parametrize(
    "case", [pytest.param(c, id="-".join(map(str, c)), marks=timeout(c)) for c in CASES]
)
def test(around, rank, case):
    act(case, rank, "call")
    if case[2] == "exit":
        atexit.register(act, case, rank, "exit")
"""

RAISES = {
    "assert": "assert 1 == 2",
    "fail": "told to",
    "odd": "Odd",
    "interrupt": "KeyboardInterrupt",
    "pytest_exit": "told to",
    "sys_exit": "SystemExit",
}
DIES = {
    "os_exit_0": "exited with code 0",
    "os_exit_3": "exited with code 3",
    "segv": "SIGSEGV",
    "abort": "SIGABRT",
    "term": "SIGTERM",
    "kill": "SIGKILL",
}
PHASES = ("setup", "call", "teardown", "exit")


def cases():
    draw = random.Random(0)
    for kind, phase in itertools.product([*RAISES, *DIES, "skip"], PHASES):
        if (kind, phase) != ("skip", "exit"):
            yield from ((kind, rank, phase, "waits") for rank in (0, 1))
            yield kind, draw.randrange(2), phase, "leaves"
    # Each of the rest takes a grace period or a timeout.
    for phase, kind in zip(PHASES, ("skip", "assert", "segv", "os_exit_3"), strict=True):
        yield kind, draw.randrange(2), phase, "sleeps"
        yield "hang", draw.randrange(2), phase, "waits" if phase in PHASES[:2] else "leaves"
    yield "kill", 0, "call", "spins"
    yield "hang_in_c", 1, "call", "waits"


CASES = list(cases())


@pytest.fixture(scope="module")
def run(make_suite):
    return make_suite(f"CASES = {CASES}\n{SOURCE}").run()


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_the_verdict_names_the_rank_and_the_fault(run, case):
    kind, rank, phase, _ = case
    test = run[f"test[{'-'.join(map(str, case))}]"]
    if kind == "skip":
        assert test.status == "skipped"
        assert f"rank {rank}: not today" in test.text
        return
    in_teardown = phase == "teardown" and kind in RAISES
    expected = "error in setup" if phase == "setup" else "failed"
    assert test.status == ("error in teardown" if in_teardown else expected), test.text
    first_line = test.text.splitlines()[0]
    if "hang" in kind:
        assert first_line.startswith(f"timed out after 2 s: rank {rank} still running")
        assert "sleep(600)" in test.text
    else:
        assert first_line.startswith(f"rank {rank}")
        assert {**RAISES, **DIES}[kind] in test.message
        assert "timed out" not in test.text
    if kind != "kill":  # nothing can run in a process that gets SIGKILL
        line = next(n for n, text in enumerate(SOURCE.splitlines(), 2) if f'"{kind}":' in text)
        assert f"test_it.py:{line}" in first_line
    assert "Connection" not in test.text  # the peer's error gets one line, in our words


def test_the_run_goes_on_to_the_end(run):
    assert (run.code, len(run.tests)) == (1, len(CASES))
