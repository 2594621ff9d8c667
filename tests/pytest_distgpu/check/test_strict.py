"""NCCL's rules, on gloo."""

import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import run

SUITE = Path(__file__).parent / "suites/wrong_on_nccl.py"
HANGS, RAISES = "on NCCL this hangs: ", "on NCCL this raises: "
# By test: how the first line starts, and words of the fix.
EXPECTED = {
    "output_read_before_the_wait": ("missing wait(): ", "call its wait()"),
    "both_send_first": (f"{HANGS}ranks 0-1 both send first", "batch_isend_irecv"),
    "both_receive_first": (f"{HANGS}ranks 0-1 both receive first", "batch_isend_irecv"),
    "tags_out_of_order": ("on NCCL this swaps data in silence", "in the order in which"),
    "a_batch_meets_a_plain_receive": (f"{HANGS}rank 0's batched send never", "at both ends"),
    "first_send_open_over_a_collective": (f"{HANGS}rank 0's isend is the first", "same point"),
    "first_batch_on_some_ranks": ("on NCCL this is undefined", "such as barrier()"),
    "groups_in_opposite_orders": ("on NCCL this may hang: ranks 0-1 start", "in one order"),
    "receive_from_any_source": (f"{RAISES}recv with no source", "src="),
    "bitwise_reduce_op[BAND]": (f"{RAISES}all_reduce with the reduce op BAND", "MIN or MAX"),
    "bitwise_reduce_op[BOR]": (f"{RAISES}all_reduce with the reduce op BOR", "MIN or MAX"),
    "bitwise_reduce_op[BXOR]": (f"{RAISES}all_reduce with the reduce op BXOR", "MIN or MAX"),
    "sparse_all_reduce": (f"{RAISES}all_reduce with a sparse tensor", "to_dense()"),
    "transposed_tensor": (f"{RAISES}all_reduce with a tensor that is not", "contiguous()"),
}
OPTING_OUT = """
    import pytest, torch, torch.distributed as dist

    @pytest.mark.world_size(2, strict=False)
    def test_opts_out(with_comms):
        dist.all_reduce(torch.ones(1, dtype=torch.int32), dist.ReduceOp.BOR)
"""

strict = pytest.mark.world_size(2, device="cpu", strict=True)


@pytest.fixture(scope="module")
def suite(make_suite):
    return make_suite({"test_it.py": SUITE, "test_opting_out.py": OPTING_OUT})


@pytest.fixture(scope="module")
def result(suite):
    return suite.run("--distgpu-device=cpu", "--distgpu-strict")


@pytest.mark.parametrize("name", EXPECTED)
def test_each_rule_says_what_nccl_would_do_where_and_the_fix(result, name):
    test, (start, fix) = result[f"test_{name}"], EXPECTED[name]
    assert test.message.startswith(start), test.text
    assert "test_it.py:" in test.text
    assert fix in test.text


def test_a_test_can_opt_out(result):
    assert result["test_opts_out"].status == "passed"


def test_without_strict_they_all_pass(suite):
    suite.run("--distgpu-device=cpu").assert_all_passed(len(EXPECTED) + 1)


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
