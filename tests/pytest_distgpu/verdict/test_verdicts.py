"""How the outcomes of several ranks become one."""

import os

import pytest

SOURCE = """
import atexit, ctypes, os, sys, threading, time, unittest
import pytest, torch, torch.distributed as dist
from pytest_distgpu.testcase import DistributedTestCase

pytestmark = pytest.mark.world_size(2)

@pytest.mark.world_size(4)
def test_same_failure():
    assert 1 == 2

def test_two_failures(with_comms, rank):
    dist.barrier()
    if rank == 0:
        raise KeyError("zero")
    raise ValueError("one")

def test_failure_outranks_skip(with_comms, rank):
    dist.barrier()
    if rank == 0:
        pytest.skip("no")
    raise ValueError("one")

def test_all_skip():
    pytest.skip("nowhere")

@pytest.mark.world_size(3)
def test_victims(with_comms, rank):
    assert rank != 1
    dist.barrier()

def test_own_connection_error():
    raise RuntimeError("Connection reset by peer")

@pytest.mark.xfail(strict=True)
def test_xfail_on_one_rank(rank):
    assert rank == 0

@pytest.mark.xfail(strict=True)
def test_strict_xpass():
    pass

@pytest.mark.xfail(strict=False)
def test_xpass():
    pass

@pytest.mark.xfail(raises=KeyError)
def test_xfail_ignores_victims(with_comms, rank):
    if rank:
        raise KeyError
    dist.barrier()

@pytest.mark.xfail(raises=KeyError)
def test_xfail_other_exception(with_comms, rank):
    dist.barrier()
    raise [KeyError, ValueError][rank]

@pytest.mark.xfail(raises=KeyError)
def test_xfail_other_crash(rank):
    os._exit(0)

@pytest.mark.xfail
def test_xfail_crash(rank):
    os.abort()

def test_imperative_xfail(rank):
    if rank:
        pytest.xfail("known")

def test_imperative_xfail_hides_no_failure(with_comms, rank):
    dist.barrier()
    if rank:
        pytest.xfail("known")
    raise ValueError

def test_mark_added_in_rank(request, rank):
    request.applymarker(pytest.mark.xfail(strict=True))
    assert rank

@pytest.fixture
def slow_teardown(tmp_path, rank):
    yield
    time.sleep(1.6)
    print("torn down")

def test_failing_ranks_finish_their_teardown(slow_teardown):
    assert False

def test_late_failure(rank):
    time.sleep(1.5 * rank)
    assert rank == 0

def test_child_runs_on_into_the_harness(rank):
    if pid := os.fork():
        os.waitpid(pid, 0)
        assert rank == 0

def test_thread_crashes_after_the_test(rank):
    threading.Timer(0.1, os.abort).start()

def test_exit_handler_runs():
    atexit.register(print, "handled")

def test_output(rank):
    print("python", rank)
    print("error", rank, file=sys.stderr)
    ctypes.CDLL(None).printf(b"from C\\n")
    os.system("echo from a child")
    os.write(1, bytes(range(256)))
    assert False, "\\x00\\x1b\\udc80"

def test_flood(rank):
    print("HEAD" + "x" * 5_000_000 + "TAIL")
    assert False

def test_output_before_a_crash(rank):
    print("last words", end="")
    os._exit(1)

def test_log_before_a_crash(rank):
    import logging
    logging.getLogger("mine").error("rank %d gives up", rank)
    os.abort()

def test_one_line_two_messages(with_comms, rank):
    dist.barrier()
    raise ValueError(f"\\nshard {rank} is stale")

@pytest.mark.world_size(1, timeout=60)
def test_logs_from_a_signal_handler():
    import logging, signal
    handled = []
    def handler(*_):
        logging.getLogger("mine").error("tick")
        handled.append(signal.setitimer(signal.ITIMER_REAL, 0.0005))
    signal.signal(signal.SIGALRM, handler)
    handler()
    while len(handled) < 200:
        logging.getLogger("mine").error("x" * 100_000)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)

def test_no_gpu():
    raise RuntimeError("No CUDA GPUs are available")

class TestUnittest(DistributedTestCase):
    @unittest.expectedFailure
    def test_expected(self):
        self.assertEqual(self.rank, 0)

    @unittest.expectedFailure
    def test_unexpected(self):
        pass
"""

STATUSES = {
    "test_same_failure": "failed",
    "test_two_failures": "failed",
    "test_failure_outranks_skip": "failed",
    "test_all_skip": "skipped",
    "test_victims": "failed",
    "test_own_connection_error": "failed",
    "test_xfail_on_one_rank": "xfailed",
    "test_strict_xpass": "failed",
    "test_xpass": "xpassed",
    "test_xfail_ignores_victims": "xfailed",
    "test_xfail_other_exception": "failed",
    "test_xfail_other_crash": "failed",
    "test_xfail_crash": "xfailed",
    "test_imperative_xfail": "xfailed",
    "test_imperative_xfail_hides_no_failure": "failed",
    "test_mark_added_in_rank": "xfailed",
    "test_failing_ranks_finish_their_teardown": "failed",
    "test_late_failure": "failed",
    "test_child_runs_on_into_the_harness": "failed",
    "test_thread_crashes_after_the_test": "failed",
    "test_exit_handler_runs": "passed",
    "test_output": "failed",
    "test_flood": "failed",
    "test_output_before_a_crash": "failed",
    "test_log_before_a_crash": "failed",
    "test_one_line_two_messages": "failed",
    "test_logs_from_a_signal_handler": "passed",
    "test_no_gpu": "failed",
    "TestUnittest::test_expected": "xfailed",
    "TestUnittest::test_unexpected": "failed",
}


@pytest.fixture(scope="module")
def run(make_suite):
    return make_suite(SOURCE).run()


def test_statuses(run):
    assert run.statuses == STATUSES


def test_identical_failures_merge(run):
    test = run["test_same_failure"]
    assert test.message == "ranks 0-3: assert 1 == 2"
    assert test.text.count(">       assert 1 == 2") == 1


def test_different_failures_are_all_shown(run):
    text = run["test_two_failures"].text
    assert "KeyError: 'zero'" in text
    assert "ValueError: one" in text


def test_victims_get_one_line_after_the_cause(run):
    lines = run["test_victims"].text.splitlines()
    assert lines[0].startswith("rank 1 failed at test_it.py:")
    assert any(line.startswith("E       assert 1 != 1") for line in lines)
    assert lines[-1].startswith(("ranks 0, 2: stranded", "rank 2: st"))
    assert "c10d_logger" not in str(run["test_victims"].sections)


def test_a_skip_of_all_ranks_keeps_its_reason_and_line(run):
    assert "test_it.py', 25, 'Skipped: nowhere'" in run["test_all_skip"].text


def test_the_unexpected_failure_leads(run):
    assert run["test_xfail_other_exception"].message == "rank 1: ValueError"


def test_teardown_and_exit_handlers_run(run):
    for name, text in [
        ("test_failing_ranks_finish_their_teardown", "torn down\n"),
        ("test_exit_handler_runs", "handled\n"),
    ]:
        assert run[name].sections["Captured stdout rank 1 teardown"] == text


@pytest.mark.parametrize("rank", [0, 1])
def test_output_is_kept_by_rank(run, rank):
    sections = run["test_output"].sections
    stdout = sections[f"Captured stdout rank {rank} call"]
    assert stdout.startswith(f"python {rank}\nfrom C\nfrom a child\n")
    assert sections[f"Captured stderr rank {rank} call"] == f"error {rank}\n"


def test_output_is_capped(run):
    stdout = run["test_flood"].sections["Captured stdout rank 0 call"]
    assert (stdout[:4], stdout[-5:]) == ("HEAD", "TAIL\n")
    assert f"{5_000_009 - 2 * 65536:,} bytes of output cut" in stdout


def test_output_survives_a_crash(run):
    assert "last words" in run["test_output_before_a_crash"].sections.values()


def test_logs_survive_a_crash(run):
    log = run["test_log_before_a_crash"].sections["Captured log rank 1 call"]
    assert (log.split()[0], log.endswith("rank 1 gives up")) == ("ERROR", True)


def test_a_second_failure_at_one_line_shows_what_differs(run):
    test = run["test_one_line_two_messages"]
    other = 1 - int(test.text.split()[1])
    assert f"rank {other} failed at the same line: shard {other} is stale" in test.text


def test_a_cpu_rank_that_reaches_for_a_gpu_is_told_why_it_has_none(run):
    assert "Put tensors on with_comms.device" in run["test_no_gpu"].text


def test_output_streams_with_a_rank_prefix(make_suite, tmp_path):
    suite = make_suite(f"""
        import os, pytest

        @pytest.mark.world_size(2)
        def test(rank):
            print("né", rank)
            if rank == 1:
                open({str(tmp_path / "go")!r}).read()
            print("unfinished", end="")
    """)
    os.mkfifo(tmp_path / "go")
    process = suite.start("-s")
    assert any("[rank 1] né 1" in line.decode() for line in process.stdout)
    (tmp_path / "go").write_text("")  # the test cannot end before we have seen its line
    assert b"[rank 1] unfinished\n" in process.stdout.read()
    assert process.wait() == 0
