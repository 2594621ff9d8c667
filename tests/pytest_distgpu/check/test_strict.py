"""Which tests are judged by NCCL's rules, and sound programs that those rules must let through."""

import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import run

strict = pytest.mark.world_size(2, device="cpu", strict=True)

# By test: whether a call that NCCL refuses fails it by default, and under --distgpu-strict.
JUDGED = {
    "plain": (True, True),
    "subgroup": (True, True),
    "own_group_with_no_backend": (True, True),
    "asks_for_gpus": (True, True),
    "asks_for_strict": (True, True),
    "asks_for_the_cpu": (False, True),
    "asks_for_gloo": (False, True),
    "own_gloo_group": (False, True),
    "gloo_subgroup": (False, False),
    "opts_out": (False, False),
    "unchecked": (False, False),
}


@pytest.fixture(scope="module")
def suite(make_suite):
    return make_suite({"test_it.py": Path(__file__).parent / "suites/whose_rules.py"})


@pytest.mark.parametrize("asked", [False, True])
def test_which_tests_are_judged_by_nccls_rules(suite, asked):
    result = suite.run("--distgpu-missing-gpu=cpu", *["--distgpu-strict"] * asked)
    for name, judged in JUDGED.items():
        refused = result[f"test_{name}"].message.startswith("on NCCL this raises")
        assert (name, result[f"test_{name}"].status) == (name, "failed" if refused else "passed")
        assert (name, refused) == (name, judged[asked])
    assert result["test_a_missing_wait_on_gloo"].message.startswith("missing wait()")
    assert result["test_a_missing_wait_that_opts_out"].status == "passed"
    assert "no call was checked in 1 test, since the check was off" in result.output


def test_the_backend_option_can_ask_for_gloo(suite):
    suite.run("--distgpu-backend=gloo", "-k", "plain").assert_all_passed(1)


def test_the_option_needs_the_check(suite):
    result = suite.run("--distgpu-no-check", "-o", "distgpu_strict=true")
    assert result.code == pytest.ExitCode.USAGE_ERROR
    assert "--distgpu-strict needs the collective check" in result.output


def test_strict_needs_the_check():
    with pytest.raises(ValueError, match="strict=True needs the collective check"):
        run(print, world_size=2, strict=True, check=False)


def exchange(sends, receives):
    calls = [dist.P2POp(dist.isend, torch.ones(1), peer) for peer in sends]
    calls += [dist.P2POp(dist.irecv, torch.ones(1), peer) for peer in receives]
    for work in dist.batch_isend_irecv(calls):
        work.wait()


@pytest.mark.world_size(3, device="cpu", strict=True)
def test_batches_on_all_ranks_and_then_on_some(with_comms, rank):
    exchange([(rank + 1) % 3], [(rank - 1) % 3])
    if rank < 2:
        exchange([1 - rank], [1 - rank])
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == 3


@strict
def test_a_later_send_may_stay_open_over_a_collective(with_comms, rank):
    x = torch.tensor([rank + 1])
    dist.recv(x, 0, tag=1) if rank else dist.send(x, 1, tag=1)
    work = None if rank else dist.isend(x, 1, tag=2)
    dist.all_reduce(torch.ones(1))
    work.wait() if work else dist.recv(x, 0, tag=2)
    assert x.item() == 1


@strict
def test_a_group_that_asks_for_gloo_keeps_the_rules_of_gloo(with_comms, rank):
    group = dist.new_group(backend="gloo")
    dist.all_reduce(flags := torch.tensor([1 << rank]), dist.ReduceOp.BOR, group)
    work = dist.isend(torch.ones(1), 1 - rank, group)
    dist.recv(torch.ones(1), group=group)
    work.wait()
    assert flags.item() == 3


@strict
def test_the_calls_of_another_thread_have_no_order_against_the_tests(with_comms, rank):
    group = dist.new_group()
    thread = threading.Thread(
        target=dist.all_reduce, args=(x := torch.ones(1), dist.ReduceOp.SUM, group)
    )
    if rank:
        dist.all_reduce(x, group=group)
        dist.barrier()
    else:
        work = dist.barrier(async_op=True)
        thread.start()
        work.wait()
        thread.join()
    assert x.item() == 2
