"""Every kind of fault, in each rank and phase, against each thing that the peer may be doing."""

import functools
import itertools
import json
import random
from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"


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
            rank = draw.randrange(2)
            yield kind, rank, phase, "waits"
            yield kind, 1 - rank, phase, "leaves"
    # Each of the rest takes a grace period or a timeout.
    for phase, kind in zip(PHASES, ("fail", "assert", "segv", "os_exit_3"), strict=True):
        yield kind, draw.randrange(2), phase, "sleeps"
        yield "hang", draw.randrange(2), phase, "waits" if phase in PHASES[:2] else "leaves"
    yield "kill", 0, "call", "spins"
    yield "hang_in_c", 1, "call", "waits"


CASES = list(cases())
BY_ROUTE = {
    "auto": CASES,
    "fresh": [case for case in CASES if case[3] == "leaves" or "hang" in case[0]],
    # Here each rank imports torch.
    "spawn": [("assert", 1, "call", "waits"), ("segv", 0, "exit", "waits"), CASES[-1]],
}


def name(case):
    return "-".join(map(str, case))


@pytest.fixture(scope="module")
def on(make_suite):
    @functools.cache
    def run(route):
        files = {"test_it.py": SUITES / "faults.py", "cases.json": json.dumps(BY_ROUTE[route])}
        return make_suite(files).run(f"--distgpu-start={route}")

    return run


@pytest.mark.parametrize(
    "route, case",
    [pytest.param(r, c, id=f"{r}-{name(c)}") for r, some in BY_ROUTE.items() for c in some],
)
def test_the_verdict_names_the_rank_and_the_fault(on, route, case):
    kind, rank, phase, _ = case
    run = on(route)
    test = run[f"test[{name(case)}]"]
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
        assert f"test_it.py:{run.line(kind)}" in first_line
    assert "Connection" not in test.text  # the peer's error gets one line, in our words


@pytest.mark.parametrize("route", BY_ROUTE)
def test_the_run_goes_on_to_the_end(on, route):
    assert (on(route).code, len(on(route).tests)) == (1, len(BY_ROUTE[route]))
