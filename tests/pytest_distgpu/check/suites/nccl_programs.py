"""A program for each of NCCL's rules, which with `wrong=False` is its sound neighbour.

They run on the CPU, on simulated GPUs and, by `ci/gpu` with the check off, on real ones. So each
asserts its result, and makes the host wait where a hang would otherwise go unseen.
"""

from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.world_size(2, timeout=120)
three_ranks = pytest.mark.world_size(3, timeout=120)
needs_gpus = pytest.mark.gpu  # the program has no counterpart on the CPU
LARGE = 1 << 23  # elements: NCCL lets a small send through


class Prediction(NamedTuple):
    effect: str  # what NCCL does
    report: str  # words of the first line of our report, or "" if any failure will do
    error: str  # words of the error, if simulated GPUs raise one in place of a report


PREDICTIONS = {}  # by the name of the test


def program(effect, report, error="", cases=("",)):
    """`{}` in the words stands for the case, which the program gets as `case`."""

    def register(test):
        for case in cases:
            name = f"{test.__name__}[{case}-wrong]" if case else f"{test.__name__}[wrong]"
            PREDICTIONS[name] = Prediction(effect, report.format(case), error.format(case))
        if any(cases):
            test = pytest.mark.parametrize("case", cases)(test)
        return pytest.mark.parametrize("wrong", [True, False], ids=["wrong", "sound"])(test)

    return register


def races(words, **options):
    return program("races", words, **options)


@pytest.fixture
def ones(with_comms):
    return lambda *shape, **options: torch.ones(*shape, device=with_comms.device, **options)


@pytest.fixture
def count(with_comms):
    """Makes a tensor whose elements are 0, 1, 2, ..."""
    return lambda *shape: (
        torch.arange(float(torch.Size(shape).numel())).view(shape).to(with_comms.device)
    )


def one_way(x, sender, group=None):
    """Between ranks 0 and 1."""
    if dist.get_rank() == sender:
        dist.send(x, 1 - sender, group)
    else:
        dist.recv(x, sender, group)


def connect(x, group=None):
    one_way(x, 0, group)
    one_way(x, 1, group)


def batch(*calls, group=None):
    return dist.batch_isend_irecv([dist.P2POp(*call, group) for call in calls])


def wait(works):
    for work in works:
        work.wait()


gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


# Waits.


@races("reads the output of all_reduce")
def test_read_before_the_wait(ones, wrong):
    work = dist.all_reduce(x := ones(4), async_op=True)
    if not wrong:
        work.wait()
    total = x.sum()
    work.wait()
    assert total == 8


@races("writes the input of isend")
def test_write_before_the_wait(ones, rank, wrong):
    x = ones(4)
    if rank:
        dist.recv(x, 0)
        return
    work = dist.isend(x, 1)
    x.fill_(1) if wrong else x.sum()
    work.wait()


@races("frees the output of all_reduce", cases=("data", "storage"))
def test_freed_before_the_wait(ones, wrong, case):
    work = dist.all_reduce(x := ones(4), async_op=True)
    if not wrong:
        work.wait()
    if case == "data":
        x.data = ones(4)
    else:
        x.untyped_storage().resize_(0)
    work.wait()


@races("reads the output of irecv")
def test_a_collective_is_no_wait_for_a_plain_message(ones, rank, wrong):
    dist.all_reduce(x := ones(4))
    call = dist.irecv if rank else dist.isend
    works = [call(x, 1 - rank)] if wrong else batch((call, x, 1 - rank))
    dist.all_reduce(ones(1))
    x.sum()
    wait(works)


@races("reads the output of all_gather")
def test_a_blocking_call_is_no_wait_for_a_list(ones, wrong):
    parts = [ones(2), ones(2)]
    work = dist.all_gather(parts, ones(2), async_op=True)
    later = dist.all_reduce(ones(1), async_op=not wrong)
    if later:
        later.wait()
    parts[0].sum()
    work.wait()


@races("reads the output of all_reduce")
def test_a_finished_future_is_no_wait(ones, wrong):
    future = dist.all_reduce(ones(4), async_op=True).get_future()
    while not future.done():
        pass
    (future.value() if wrong else future.wait())[0].sum()


@races("reads the output of all_reduce")
def test_a_callback_is_no_wait(ones, wrong):
    future = dist.all_reduce(x := ones(4), async_op=True).get_future()
    future = future.then(lambda done: done.value()[0].clone())
    if not wrong:
        future.wait()
    x.sum()
    assert future.wait()[0] == 2


@races("the output of reduce_scatter_tensor")
def test_only_the_calls_of_one_group_are_in_order(count, rank, wrong):
    other, whole = dist.new_group() if wrong else None, count(8)
    own = whole.chunk(2)[rank]
    first = scatter_single(own, whole, async_op=True)
    gather_single(whole, own, other, async_op=True).wait()
    assert whole.equal(2 * count(8))
    first.wait()
    assert whole.equal(2 * count(8))


@needs_gpus
@races("reads the output of all_reduce")
def test_a_wait_orders_one_stream(ones, wrong):
    work = dist.all_reduce(x := ones(4), async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
    if not wrong:
        work.wait()
    x.sum()


# The order of calls.


@program("raises or hangs", "ranks 0-1 both {} first", cases=("send", "receive"))
def test_both_ranks_begin_alike(ones, rank, wrong, case):
    calls = [(dist.isend, ones(4), 1 - rank), (dist.irecv, x := ones(4), 1 - rank)]
    if case == "receive":
        calls.reverse()
    wait([call(*arguments) for call, *arguments in calls] if wrong else batch(*calls))
    assert x.sum() == 4


@program("hangs", "ranks 0-1 both send first")
def test_both_send_first_once_connected(ones, rank, wrong):
    connect(ones(1))
    calls = [(dist.isend, ones(LARGE)), (dist.irecv, x := ones(LARGE))]
    if rank and not wrong:
        calls.reverse()
    wait([call(tensor, 1 - rank) for call, tensor in calls])
    assert x[0] == 1


@program("wrong data", "tags are ignored")
def test_tags_out_of_order(ones, rank, wrong):
    if rank == 0:
        wait([dist.isend(ones(1) * tag, 1, tag=tag) for tag in (1, 2)])
        return
    for tag in (2, 1) if wrong else (1, 2):
        dist.recv(x := ones(1), 0, tag=tag)
        assert x.item() == tag


@program("hangs", "rank 0's batched isend never meets rank 1's plain recv")
def test_a_batch_meets_a_plain_receive(ones, rank, wrong):
    dist.all_reduce(x := ones(1))
    if rank and wrong:
        dist.recv(x, 0)
    else:
        wait(batch((dist.irecv if rank else dist.isend, x, 1 - rank)))
    assert x.item() == 2


def open_over_a_barrier(start, finish, group=None):
    """Rank 0 makes its call before a barrier, and rank 1 its own after it."""
    works = [] if dist.get_rank() else start()
    dist.barrier(group)
    finish() if dist.get_rank() else wait(works)


@program("hangs", "rank 0's isend is the first message to rank 1")
def test_a_first_send_stays_open(ones, wrong):
    x = ones(1)
    if not wrong:
        one_way(x, 0)
    open_over_a_barrier(lambda: [dist.isend(x, 1)], lambda: dist.recv(x, 0))


@program("hangs", "rank 0's irecv is the first message from rank 1")
def test_a_first_reply_stays_open(ones, wrong):
    one_way(x := ones(1), 0)
    if not wrong:
        one_way(x, 1)
    open_over_a_barrier(lambda: [dist.irecv(x, 1)], lambda: dist.send(x, 0))


@program("hangs", "rank 0's isend is the first message to rank 1")
def test_a_first_batch_stays_open(ones, rank, wrong):
    other, x = dist.new_group(), ones(1)
    dist.all_reduce(x)
    if not wrong:
        dist.all_to_all_single(ones(2), ones(2))  # it is made of messages, and so connects
    start = lambda: batch((dist.irecv if rank else dist.isend, x, 1 - rank))  # noqa: E731
    open_over_a_barrier(start, lambda: wait(start()), other)


@program("hangs", "rank 0's irecv is the first message from rank 1")
def test_only_a_first_collective_holds_up_the_host(ones, rank, wrong):
    x = ones(1)
    if not wrong:
        dist.all_reduce(ones(1))
    work = None if rank else dist.irecv(x, 1)
    dist.all_reduce(ones(1))
    dist.send(x, 0) if rank else work.wait()
    assert x.item() == 1


@three_ranks
@program("undefined", "is batch_isend_irecv on only ranks 0-1")
def test_a_first_batch_on_some_ranks(ones, rank, wrong):
    if not wrong:
        dist.barrier()
    if rank < 2:
        wait(batch((dist.irecv if rank else dist.isend, ones(1), 1 - rank)))


@program("may hang", "start collectives on two groups in opposite orders")
def test_groups_in_opposite_orders(ones, rank, wrong):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.all_reduce(ones(1), group=group)
    if rank and wrong:
        groups.reverse()
    wait([dist.all_reduce(ones(1), group=group, async_op=True) for group in groups])


@needs_gpus
@program("hangs", "waits in recv")
def test_a_blocking_call_holds_up_one_stream(ones, rank, wrong):
    groups, x, y = [dist.new_group(), dist.new_group()], ones(1), ones(1)
    for sender, group in enumerate(groups):
        one_way(x, sender, group)
    stream = torch.cuda.current_stream() if wrong else torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        dist.recv(y, 1 - rank, groups[1 - rank])
    dist.send(x, 1 - rank, groups[rank])
    torch.cuda.synchronize()
    assert y.item() == 1


def open_eagerly(rank):
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)


@needs_gpus
@three_ranks
@program("hangs", "with device_id it splits the default group", cases=("named", "local"))
def test_a_group_made_by_its_members_alone(rank, wrong, case):
    open_eagerly(rank)
    if rank < 2 or not wrong:
        pair = dist.new_group([0, 1], use_local_synchronization=wrong and case == "local")
    if rank < 2:
        dist.all_reduce(x := torch.ones(1, device="cuda"), group=pair)
        assert x.item() == 2
    dist.barrier()


@needs_gpus
@three_ranks
@program("undefined", "mismatch in the ranks of new_group")
def test_lists_that_differ_matter_once_the_group_is_used(ones, rank, wrong):
    group = dist.new_group([0, 1] if rank < 2 else [2])
    if wrong:
        dist.all_reduce(x := ones(1), group=group)
        x.item()
    dist.barrier()


# Single calls.


@program("raises", "recv with no source", "does not support recvAnysource")
def test_a_receive_from_any_source(ones, rank, wrong):
    connect(ones(1))
    dist.recv(ones(1), None if wrong else 0) if rank else dist.send(ones(1), 1)


@program("raises", "all_gather_coalesced with any", "does not support allgather_coalesced")
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_all_gather_coalesced(ones, wrong):
    if wrong:
        dist.all_gather_coalesced([[ones(1)], [ones(1)]], [ones(1)])
    else:
        dist.all_gather([ones(1), ones(1)], ones(1))


@program("raises", "the reduce op {}", "Cannot use ReduceOp.{}", cases=("BAND", "BOR", "BXOR"))
def test_a_bitwise_reduce_op(ones, wrong, case):
    dist.all_reduce(ones(1, dtype=torch.int32), getattr(dist.ReduceOp, case if wrong else "MAX"))


@program("raises", "all_reduce with a sparse tensor", "all_reduce with sparse tensors")
def test_a_sparse_all_reduce(ones, wrong):
    dist.all_reduce(ones(2).to_sparse() if wrong else ones(2))


@program("raises", "all_reduce with a tensor that is not contiguous", "must be contiguous")
def test_a_transposed_tensor(ones, wrong):
    images = ones(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    dist.all_reduce(ones(2, 3).T if wrong else images)


@program("raises", "gather with a tensor that is not contiguous", "must be contiguous")
def test_a_gather_of_a_column(ones, rank, wrong):
    column = ones(3, 2)[:, 0]
    dist.gather(column if wrong else column.contiguous(), None if rank else [ones(3), ones(3)])


LACKING = ("int16", "uint16", "uint32", "uint64", "float8_e8m0fnu")


@program(
    "raises", "the dtype {}", "not supported for NCCL", [d for d in LACKING if hasattr(torch, d)]
)
def test_a_dtype_that_nccl_lacks(ones, wrong, case):
    raw = ones(8, dtype=torch.uint8)
    one_way(raw.view(getattr(torch, case)) if wrong else raw, 0)


@program("raises", "the dtype complex64", "not supported for NCCL")
def test_a_complex_reduce_scatter(ones, wrong):
    part, whole = ones(2, dtype=torch.complex64), ones(4, dtype=torch.complex64)
    scatter_single(*(each if wrong else torch.view_as_real(each) for each in (part, whole)))
    assert part.tolist() == [2, 2]


@program("raises", "not enough values to unpack", "not enough values to unpack")
def test_a_batch_has_one_handle(ones, rank, wrong):
    works = batch((dist.isend, ones(1) * 2, 1 - rank), (dist.irecv, x := ones(1), 1 - rank))
    works[0].wait()
    assert x.item() == 2
    works[0].wait()  # on gloo, a second wait would never end
    if wrong:
        _, _ = works


@needs_gpus
@program("raises", "", "invalid usage")
def test_a_message_to_oneself(ones, rank, wrong):
    calls = [(dist.isend, ones(1) * 2, rank), (dist.irecv, x := ones(1), rank)]
    wait([call(*arguments) for call, *arguments in calls] if wrong else batch(*calls))
    assert x.item() == 2


@needs_gpus
@program("raises", "", "tensor not on device passed to init_process_group")
def test_a_tensor_off_the_bound_device(rank, wrong):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    open_eagerly(rank)
    dist.all_reduce(torch.ones(1, device=f"cuda:{1 - rank if wrong else rank}"))


@needs_gpus
@program("raises", "", "No backend type associated with device type cpu")
def test_a_tensor_left_on_the_cpu(ones, wrong):
    dist.all_reduce(ones(1).cpu() if wrong else ones(1))


def coalesced(tensor):
    dist.group.WORLD.allreduce_coalesced([tensor]).wait()


def gather_to(root, parts, own):
    options = dist.GatherOptions()
    options.rootRank = root
    dist.group.WORLD.gather([parts] if root in (2, dist.get_rank()) else [], [own], options).wait()


def to_itself(tensor):
    wait(batch((dist.isend, tensor, dist.get_rank()), (dist.irecv, tensor + 1, dist.get_rank())))


def premul(tensor):
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(2.0))


# By words of NCCL's error, a call that is wrong if its second argument is 1, and sound if it is 0.
# On the CPU, gloo's own error may come before our report.
REFUSED = {
    "must be CUDA and dense": lambda ones, wrong: gather_single(
        ones(2).cpu() if wrong else ones(2), ones(1)
    ),
    "invalid root rank": lambda ones, wrong: gather_to(2 * wrong, [ones(1), ones(1)], ones(1)),
    "Incorrect": lambda ones, wrong: gather_to(0, [ones(1) for _ in range(2 + wrong)], ones(1)),
    "invalid tensor size": lambda ones, wrong: gather_to(0, [ones(1), ones(1 + wrong)], ones(1)),
    "same number of elements": lambda ones, wrong: dist.all_gather(
        [ones(1), ones(2)], ones(dist.get_rank() + 1 + wrong)
    ),
    "same type as input": lambda ones, wrong: gather_single(
        ones(2, dtype=torch.int32 if wrong else None), ones(1)
    ),
    "output size times world size": lambda ones, wrong: scatter_single(ones(1), ones(2 + wrong)),
    "world_size times input": lambda ones, wrong: gather_single(ones(2 + wrong), ones(1)),
    "does not divide equally": lambda ones, wrong: dist.all_to_all_single(ones(2), ones(2 + wrong)),
    "Tensors for P2P must be": lambda ones, wrong: to_itself(ones(4)[:: 1 + wrong]),
    "Tensors must be non-overlapping": lambda ones, wrong: coalesced(ones(4)[:: 1 + wrong]),
    "Unsupported Float8": lambda ones, wrong: dist.all_reduce(
        ones(1).to(torch.float8_e4m3fnuz if wrong else torch.float16)
    ),
    "Unconvertible NCCL type": lambda ones, wrong: dist.all_to_all_single(
        *(ones(2, dtype=torch.uint32 if wrong else torch.int32) for _ in range(2))
    ),
    "AVG with boolean": lambda ones, wrong: dist.all_reduce(
        ones(1, dtype=torch.bool if wrong else None), dist.ReduceOp.AVG
    ),
    "PreMulSum Data type": lambda ones, wrong: premul(ones(1).long() if wrong else ones(1)),
}
NOT_ON_GLOO = (
    *("must be CUDA and dense", "same number of elements", "Tensors for P2P must be"),
    *("AVG with boolean", "PreMulSum Data type"),
)


@program("raises", "", "{}", cases=REFUSED)
def test_a_call_is_refused(with_comms, ones, wrong, case):
    if with_comms.device.type == "cpu" and case in NOT_ON_GLOO:
        pytest.skip("needs NCCL for its sound neighbour")
    REFUSED[case](ones, int(wrong))


@program("wrong data", "gather with a tensor that has gaps")
def test_a_gather_into_columns(ones, rank, wrong):
    whole = ones(4, 4)
    dimension = 1 if wrong else 0
    parts = list(whole.chunk(2, dimension))
    dist.gather(torch.full_like(parts[0], rank + 2).contiguous(), None if rank else parts)
    assert rank or parts[1].eq(3).all()


@program("wrong data", "mismatch in the layout of gather")
def test_a_gather_into_transposed_tensors(count, rank, wrong):
    parts = [count(3, 2).T if wrong else count(2, 3) for _ in range(2)]
    dist.gather(count(2, 3), None if rank else parts)
    assert rank or parts[1].equal(count(2, 3))


@program("wrong data", "scatter with a tensor that has gaps")
def test_a_scatter_of_columns(count, rank, wrong):
    parts = list(count(4, 4).chunk(2, 1 if wrong else 0))
    dist.scatter(mine := count(*parts[0].shape), None if rank else parts)
    assert mine.equal(parts[rank])


@program("wrong data", "reduce_scatter_tensor with an input and an output that lie in different")
def test_a_reduce_scatter_of_a_transposed_tensor(count, rank, wrong):
    whole = count(3, 2).T
    expected = 2 * whole[rank]
    scatter_single(part := count(1, 3), whole if wrong else whole.contiguous())
    assert part[0].equal(expected)


@program("wrong data", "all_gather_into_tensor with an input and an output that lie in different")
def test_an_all_gather_of_channels_last(count, wrong):
    image, whole = count(1, 2, 3, 4), count(2, 2, 3, 4)
    if not wrong:
        whole = whole.contiguous(memory_format=torch.channels_last)
    gather_single(whole, image.contiguous(memory_format=torch.channels_last))
    assert whole[1:].equal(image)
