"""`--distgpu-reuse` keeps ranks only while that cannot change a result."""

import pytest

REUSE = """
import os, threading, pytest, torch, torch.distributed as dist

@pytest.fixture(autouse=True)
def show(with_comms):
    print(os.getpid(), end="")

@pytest.mark.parametrize("what", {steps})
def test(what, with_comms, tmp_path):
    x = torch.ones(1)
    dist.all_reduce(x)
    assert x == with_comms.world_size
    what = what.rstrip("0123456789")
    assert what != "fail" or with_comms.rank == 0
    if what == "skip": pytest.skip()
    if what == "leak": dist.new_group()
    if what == "destroy": dist.destroy_process_group()
    if what == "thread": threading.Thread(target=threading.Event().wait, daemon=True).start()
    if what == "mismatch": dist.all_reduce(x.to([torch.int32, torch.float32][with_comms.rank]))
    if what == "unreceived" and with_comms.rank: dist.isend(x, 0)
"""


@pytest.mark.parametrize("start", ["auto", "fresh"])
def test_reuse_restarts_ranks_after_anything_unclean(make_suite, start):
    unclean = ["fail", "skip", "leak", "destroy", "thread", "mismatch", "unreceived"]
    steps = [step for index, what in enumerate(unclean) for step in (f"ok{index}", what)] + ["ok"]
    run = make_suite(REUSE.format(steps=steps)).run("--distgpu-reuse", f"--distgpu-start={start}")
    assert {name for name, status in run.statuses.items() if status == "failed"} == {
        "test[fail]",
        "test[mismatch]",
    }, run.output
    pids = [test.sections["Captured stdout rank 0 setup"] for test in run.tests.values()]
    assert pids[:-1:2] == pids[1::2]
    assert len(set(pids)) == len(unclean) + 1


def test_kept_ranks_are_given_only_to_tests_that_they_suit(make_suite):
    first = """
        import os, signal, unittest, pytest, torch.distributed as dist
        from pytest_distgpu.testcase import DistributedTestCase

        pytestmark = pytest.mark.world_size(2)

        def test_opens_ours(with_comms): pass

        def test_opens_its_own():
            dist.init_process_group("gloo")

        class TestSubtest(DistributedTestCase):
            def test_fails(self):
                os.FAILED_HERE = True
                with self.subTest():
                    self.fail()

        def test_after_a_failure(with_comms):
            assert not hasattr(os, "FAILED_HERE")
    """
    second = """
        import torch, torch.distributed as dist

        DRAWN = torch.rand(1).item()

        def test_same_on_import(with_comms):
            found = [None, None]
            dist.all_gather_object(found, DRAWN)
            assert found == [DRAWN] * 2
    """
    suite = make_suite({"test_a.py": first, "test_b.py": second})
    run = suite.run("--distgpu-reuse", "--distgpu-start=fresh")
    assert list(run.statuses.values()) == ["passed", "passed", "failed", "passed", "passed"]
