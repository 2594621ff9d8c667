"""pdb in ranks, through a real pseudo-terminal."""

import sys
from pathlib import Path

import pexpect
import pytest

SUITES = Path(__file__).parent / "suites"


@pytest.fixture
def spawn(make_suite):
    suite = make_suite(SUITES / "debugged.py")
    children = []

    def start(*args, cold=False):
        args = ["-m", "pytest", "--color=no", *args]
        python = sys.executable if cold else suite.python()  # a fork has no controlling terminal
        children.append(pexpect.spawn(python, args, 120, cwd=suite.path, env=suite.env))
        return children[-1]

    yield start
    for child in children:
        child.close(force=True)


def test_pdb_opens_in_the_rank_at_fault_and_clocks_stand_still(spawn):
    child = spawn("--pdb", "-k", "fails or after", cold=True)
    child.expect_exact("(Pdb rank 1) ")
    assert b"assert 1 == 0" in child.before
    child.sendline("import time; time.sleep(3.5); print(secret * 2)")
    child.expect_exact("82")
    child.sendline("c")
    child.expect_exact("1 failed, 1 passed")
    assert b"(Pdb rank 0" not in child.before
    assert b"rank 1: assert 1 == 0" in child.before
    assert b"timed out" not in child.before


def test_breakpoints_take_turns(spawn):
    child = spawn("-k", "breaks", "--distgpu-start=fresh")
    seen = set()
    for _ in range(2):
        child.expect(r"\(Pdb rank (\d)\) ")
        rank = int(child.match[1])
        seen.add(rank)
        child.sendline("p secret * 2")
        child.expect_exact(str(100 + 2 * rank))
        child.expect_exact(f"(Pdb rank {rank}) ")
        child.sendline("c")
    child.expect_exact("1 passed")
    assert seen == {0, 1}


def test_quitting_ends_the_run(spawn):
    child = spawn("--pdb")
    child.expect_exact("(Pdb rank 1) ")
    child.sendline("q")
    child.expect_exact("Quitting debugger")
    child.expect(pexpect.EOF)
    assert b"passed" not in child.before


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_pdb_opens_for_a_subtest(spawn):
    child = spawn("--pdb", "-k", "subtest")
    child.expect_exact("(Pdb rank 1) ")
    child.sendline("c")
    child.expect_exact("contains 1 failed subtest")
