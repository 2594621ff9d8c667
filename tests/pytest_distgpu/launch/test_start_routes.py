"""Whatever happened before the first test, ranks are sound and the summary says why."""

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


def test_a_plugin_that_read_its_rank_before_ours_was_loaded(make_suite):
    early = {"early.py": "import os\nRANK = int(os.getenv('RANK', 0))"}
    run = make_suite(early | module("it", "import early", "assert early.RANK == rank")).run(
        "-pearly"
    )
    run.assert_all_passed(1)
    assert "start: fresh (early.py may have read RANK on import)" in run.output


def test_each_rank_has_its_own_place_in_a_file_opened_on_import(make_suite):
    opens = "FILE = open('data', 'rb', buffering=0)\nFILE.read(1)"
    run = make_suite({"data": "abc"} | module("it", opens, "assert FILE.read() == b'bc'")).run()
    run.assert_all_passed(1)
    assert "start: fork" in run.output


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
