"""Whatever happened before the first test, ranks are sound and the summary says why."""

import pytest

WORKS = """
import pytest, torch, torch.distributed as dist

@pytest.mark.world_size(2, timeout=60)
def test_{name}(with_comms, rank):
    torch.set_num_threads(2)
    assert (torch.ones(1000, 1000) @ torch.ones(1000, 1000)).sum() == 1e9
    {check}
"""


def module(name, preamble, check="pass"):
    return {f"test_{name}.py": preamble + WORKS.format(name=name, check=check)}


def test_modules_that_spoil_a_fork_are_imported_by_each_rank(make_suite):
    holds_lock = """
import threading
LOCK, held = threading.Lock(), threading.Event()
def hold():
    with LOCK:
        held.set()
        threading.Event().wait()
THREAD = threading.Thread(target=hold, name="holder", daemon=True)
THREAD.start()
held.wait()
"""
    reads = "from os import environ\nRANK = int(environ.get('RANK', 0))"
    copies = "import os\nENV = dict(os.environ)"
    run = make_suite(
        module("clean", "import os\nPID = os.getpid()", "assert PID != os.getpid()")
        | module("thread", holds_lock, "assert THREAD.is_alive()")
        | module("reads", reads, "assert RANK == rank")
        | module("copies", copies, "assert ENV['RANK'] == str(rank)")
    ).run()
    run.assert_all_passed(4)
    assert "start: fresh (thread 'holder' is running)\n" in run.output
    assert "ranks import the tests (test_reads.py reads RANK on import)" in run.output


def test_an_openmp_pool_rules_out_the_fork(make_suite):
    pool = "import torch\ntorch.set_num_threads(2)\ntorch.ones(10_000_000).exp().sum()"
    run = make_suite(module("pool", pool)).run()
    run.assert_all_passed(1)
    assert "start: fresh (native threads" in run.output


def test_a_conftest_that_reads_its_rank(make_suite):
    conftest = "import os, builtins\nbuiltins.SIZE = os.getenv('WORLD_SIZE', '1')"
    run = make_suite({"conftest.py": conftest} | module("it", "", "assert SIZE == '2'")).run()
    run.assert_all_passed(1)
    assert "start: fresh (conftest.py reads WORLD_SIZE on import)" in run.output


def test_the_template_learns_and_is_replaced_when_lost(make_suite):
    run = make_suite("""
        import os, signal, sys, time, pytest, torch

        STATE = []

        def test_unmarked_work_does_not_reach_ranks():
            STATE.append(torch.ones(10_000_000).exp().sum())

        @pytest.mark.world_size(1)
        def test_imports():
            assert not STATE and "colorsys" in sys.modules
            assert "torch.distributed.rendezvous" in sys.modules
            assert "torch.distributed.elastic.utils.data" not in sys.modules
            import torch.distributed.elastic.utils.data

        @pytest.mark.world_size(1)
        def test_learned():
            assert "torch.distributed.elastic.utils.data" in sys.modules

        @pytest.mark.world_size(1)
        def test_kills_the_template():
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)

        def test_after(with_comms):
            assert not STATE
    """).run("-o", "distgpu_preload=colorsys")
    assert list(run.statuses.values()) == ["passed"] * 3 + ["failed", "passed"], run.output
    assert "start: fresh (the first template was lost)" in run.output


def test_a_preload_that_does_not_exist(make_suite):
    run = make_suite("def test(with_comms): pass").run("-o", "distgpu_preload=no_such_module")
    assert "distgpu_preload names 'no_such_module'" in run["test"].message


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
