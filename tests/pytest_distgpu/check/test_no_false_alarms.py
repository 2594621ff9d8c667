"""Sound programs that look, for a while or in the log, like broken ones."""

import ctypes
import multiprocessing
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from pytest_distgpu._check import groups as known_groups

pytestmark = pytest.mark.world_size(2, device="cpu")
three_ranks = pytest.mark.world_size(3, device="cpu")
SLOW = 1.7  # seconds: longer than it takes to call a deadlock
BRIEF = timedelta(seconds=SLOW)


def total(value=1, group=None):
    x = torch.tensor([float(value)])
    dist.all_reduce(x, group=group)
    return x.item()


@pytest.mark.world_size(4, device="cpu")
def test_slow_ranks_that_sleep_compute_or_hold_the_gil(with_comms, rank):
    end = time.monotonic() + SLOW
    if rank == 1:
        time.sleep(SLOW)
    elif rank == 2:
        while time.monotonic() < end:
            torch.ones(100, 100) @ torch.ones(100, 100)
    elif rank == 3:
        ctypes.PyDLL(None).usleep(int(SLOW * 1e6))
    assert total() == 4


def test_a_rank_that_was_blocked_and_then_cannot_answer(with_comms, rank):
    x = torch.zeros(1)
    if rank == 0:
        later = dist.isend(torch.ones(1), 1, tag=1)
        dist.barrier()
        ctypes.PyDLL(None).usleep(int(SLOW * 1e6))
        dist.send(torch.ones(1), 1)
        later.wait()
    else:
        time.sleep(1)
        dist.barrier()
        dist.recv(x, 0)
        dist.recv(x, 0, tag=1)
        assert x.item() == 1


def test_a_slow_hook_inside_backward(with_comms, rank):
    other = dist.new_group()
    pending = dist.barrier(other, async_op=True) if rank else None
    model = DistributedDataParallel(nn.Linear(1, 1))
    output = model(torch.ones(1))
    output.register_hook(lambda _: time.sleep(SLOW * rank))
    output.backward()
    (pending or dist.barrier(other, async_op=True)).wait()
    assert model.module.bias.grad.item() == 1


def test_async_ops_on_two_groups_in_opposite_orders_not_yet_waited_for(with_comms, rank):
    groups = [dist.new_group(), dist.new_group()]
    tensors = [torch.ones(1), torch.ones(2)]
    first = dist.all_reduce(tensors[rank], group=groups[rank], async_op=True)
    time.sleep(SLOW)
    dist.all_reduce(tensors[1 - rank], group=groups[1 - rank])
    first.wait()
    assert torch.cat(tensors).tolist() == [2, 2, 2]


@three_ranks
def test_a_wait_for_a_slow_rank_while_other_calls_form_a_cycle(with_comms, rank):
    pair = dist.new_group([0, 1])
    x = torch.zeros(1)
    if rank == 0:
        from_anyone = dist.irecv(x)
        sends = [dist.isend(torch.ones(1), 1, pair, tag) for tag in range(1, 5)]
        from_anyone.wait()
        dist.send(x, 1, pair)
        assert all(send.wait() for send in sends)
    elif rank == 1:
        for tag in range(5):
            dist.recv(x, 0, pair, tag)
            assert x.item() == (1 if tag else 7)
    else:
        time.sleep(SLOW)
        dist.send(torch.tensor([7.0]), 0)


@three_ranks
def test_receiving_from_any_source(with_comms, rank):
    for _ in range(20):
        if rank:
            dist.send(torch.tensor([rank]), 0)
        else:
            x = torch.zeros(1, dtype=torch.int64)
            assert dist.recv(x) == x.item() and dist.recv(x) == x.item()
    dist.barrier()
    if rank == 1:
        dist.send(torch.ones(3), 0)
    elif rank == 0:
        assert dist.recv(torch.zeros(3), 1) == 1


def test_a_buffer_for_any_source_may_be_larger_than_the_message(with_comms, rank):
    if rank:
        dist.send(torch.ones(2), 0)
    else:
        dist.recv(x := torch.zeros(4))
        assert x.tolist() == [1, 1, 0, 0]


def test_a_message_may_be_flat_at_one_end(with_comms, rank):
    x = torch.zeros(2, 3) if rank else torch.arange(6.0)
    dist.recv(x, 0) if rank else dist.send(x, 1)
    assert x.flatten().tolist() == list(range(6))


@three_ranks
def test_shapes_that_may_be_uneven(with_comms, rank):
    received = torch.empty(3 * (rank + 1), 2)
    dist.all_to_all_single(received, torch.full((6, 2), float(rank)), [rank + 1] * 3, [1, 2, 3])
    assert received[:, 0].tolist() == [peer for peer in range(3) for _ in range(rank + 1)]

    objects = [None] * 3
    dist.all_gather_object(objects, "x" * 100 * rank)
    assert list(map(len, objects)) == [0, 100, 200]
    dist.gather_object([rank] * rank, objects if rank == 1 else None, dst=1)
    dist.scatter_object_list(mine := [None], objects if rank == 1 else None, src=1)
    assert mine == [[rank] * rank]

    sparse = (torch.arange(3) <= rank).float().to_sparse()
    dist.all_reduce(sparse)
    assert sparse.to_dense().tolist() == [3, 2, 1]

    scalar = torch.ones([(), (1,), (1, 1)][rank])
    dist.all_reduce(scalar)
    assert scalar.item() == 3


@three_ranks
def test_a_rank_with_nothing_to_exchange_may_use_any_dtype(with_comms, rank):
    splits = [[0, 1, 0], [1, 0, 0], [0, 0, 0]][rank]
    x = torch.empty(0) if rank == 2 else torch.tensor([rank])
    dist.all_to_all_single(received := torch.empty_like(x), x, splits, splits)
    assert received.tolist() == [[1], [0], []][rank]


@pytest.mark.parametrize("unused", [False, True])
def test_join(with_comms, rank, unused):
    layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model = DistributedDataParallel(layers, find_unused_parameters=unused)
    with model.join():
        for _ in range(1 + 3 * rank):
            model(torch.randn(4, 2)).square().sum().backward()
    assert total(layers[1].num_batches_tracked) == 8


def test_threads_on_groups_of_their_own(with_comms, rank):
    groups = [dist.new_group() for _ in range(4)]

    def work(index):
        return [total(index, groups[index]) for _ in range(20)]

    order = [0, 1, 2, 3] if rank else [3, 2, 1, 0]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, order)) == [[2 * index] * 20 for index in order]


def test_a_cycle_that_a_thread_breaks_later(with_comms, rank):
    timer = threading.Timer(SLOW, dist.send, [torch.ones(1), 1 - rank])
    timer.start()
    dist.recv(x := torch.zeros(1), 1 - rank)
    timer.join()
    assert x.item() == 1


def test_a_cycle_of_listeners_that_an_alarm_breaks(with_comms, rank):
    listener = threading.Thread(target=dist.recv, args=(x := torch.zeros(1), 1 - rank))
    listener.start()
    rung = threading.Event()
    signal.signal(signal.SIGALRM, lambda *_: rung.set())
    signal.setitimer(signal.ITIMER_REAL, SLOW)
    rung.wait()
    dist.send(torch.ones(1), 1 - rank)
    listener.join()
    assert x.item() == 1


def test_a_group_that_one_rank_registers_by_hand(with_comms, rank):
    """As trainers do, to send weights to an inference server."""
    if rank == 0:
        c10d, store = dist.distributed_c10d, dist.HashStore()

        def server():
            backend = dist.ProcessGroupGloo(dist.PrefixStore("", store), 1, 2)
            backend.allreduce([torch.ones(5)]).wait()
            return backend

        with ThreadPoolExecutor() as pool:
            served = pool.submit(server)
            link = dist.ProcessGroup(store, 0, 2)
            gloo = dist.ProcessGroup.BackendType.GLOO
            backend = dist.ProcessGroupGloo(dist.PrefixStore("", store), 0, 2)
            link._register_backend(torch.device("cpu"), gloo, backend)
            c10d._world.pg_backend_config[link] = "cpu:gloo"
            c10d._world.pg_group_ranks[link] = {0: 0, 1: 1}
            link.allreduce([x := torch.ones(5)]).wait()
        assert served.result() and x[0] == 2
    assert total(group=dist.new_group()) == 2


@three_ranks
def test_groups_made_and_destroyed_repeatedly(with_comms, rank):
    for round_ in range(12):
        members = [[0, 1], [1, 2], [0, 1, 2]][round_ % 3]
        group = dist.new_group(members)
        if rank in members:
            for _ in range(round_ % 4 + 1):
                assert total(group=group) == len(members)
        dist.barrier()
        dist.destroy_process_group(group)


@three_ranks
def test_default_groups_of_other_sizes_and_orders(rank, tmp_path):
    worlds = [[0, 1, 2], [1, 0, 2], [0, 1, 2], [2, 0], [1], [0, 1, 2]]
    for number, members in enumerate(worlds):
        if rank in members:
            place = {"rank": members.index(rank), "world_size": len(members)}
            dist.init_process_group("gloo", f"file://{tmp_path}/{number}", **place)
            dist.all_reduce(x := torch.ones(number + 1))
            assert x[0] == len(members)
            dist.barrier()
            dist.destroy_process_group()


def test_children_with_a_group_of_their_own(rank, tmp_path):
    def session(name, size):
        dist.init_process_group("gloo", f"file://{tmp_path}/{name}", rank=rank, world_size=2)
        dist.all_reduce(torch.ones(size))
        dist.barrier()

    child = multiprocessing.get_context("fork").Process(target=session, args=("children", 5))
    child.start()
    session("ranks", 3)
    child.join()
    assert child.exitcode == 0


def test_catching_the_refusal_of_a_bad_argument_on_one_rank(with_comms, rank):
    if rank == 0:
        with pytest.raises(RuntimeError, match="invalid root rank"):
            dist.broadcast(torch.ones(5), group_src=9)
    assert total() == 2


@pytest.mark.xfail(raises=KeyError)
def test_a_caught_refusal_is_not_blamed_for_a_later_failure(with_comms, rank):
    test_catching_the_refusal_of_a_bad_argument_on_one_rank(with_comms, rank)
    raise KeyError


def polled(x):
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        time.sleep(0.01)
    return work.get_future()


WAITS = {
    "blocking": dist.all_reduce,
    "future": lambda x: dist.all_reduce(x, async_op=True).get_future().wait(),
    "polling": lambda x: polled(x).value(),
    "functional": lambda x: funcol.all_reduce(x, "sum", dist.group.WORLD).wait(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_catching_the_error_when_a_peer_has_left(with_comms, rank, wait):
    if rank == 0:
        with pytest.raises(RuntimeError, match="by peer"):
            WAITS[wait](torch.ones(1))


def test_a_cycle_that_ends_in_the_timeout_of_its_group(with_comms, rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        group.set_timeout(BRIEF)
    with pytest.raises(RuntimeError, match=r"Timed out|by peer"):
        total(group=groups[rank])


def test_a_mismatch_that_ends_in_the_limit_of_a_wait(with_comms, rank):
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match=r"timed out|by peer"):
        dist.broadcast(x, 0) if rank else dist.all_reduce(x, async_op=True).wait(BRIEF)


def test_a_monitored_barrier_that_names_the_absent_rank(with_comms, rank):
    if rank == 0:
        with pytest.raises(RuntimeError, match="Rank 1 failed to pass"):
            dist.monitored_barrier(timeout=timedelta(seconds=0.1))


def test_catching_the_mismatch_that_torch_finds_in_debug_mode(with_comms, rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group = dist.new_group()
    with pytest.raises(RuntimeError, match="Detected mismatch"):
        dist.all_reduce(torch.ones(1 + rank), group=group)


def test_a_refused_async_call_needs_no_wait(with_comms, rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group, x = dist.new_group(), torch.ones(1 + rank)
    with pytest.raises(RuntimeError, match="Detected mismatch"):
        dist.all_reduce(x, group=group, async_op=True)
    assert x.sum() == 1 + rank


def test_tracing_on_one_rank_sends_nothing(with_comms, rank):
    if rank == 0:
        dist.all_reduce(torch.ones(3, device="meta"))
        with FakeTensorMode():
            dist.all_reduce(torch.ones(4))
    assert total() == 2


def test_a_torch_function_mode_does_not_see_the_check(with_comms):
    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen, x = [], torch.ones(1)
    with Spy():
        with_comms.group.allreduce([x]).wait()
    assert seen == []
    assert x.item() == 2


def test_mocks_do_not_see_the_check(with_comms, rank):
    spy = mock.Mock(side_effect=AssertionError)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("builtins.open", "os.listdir", "os.write", "json.dumps"):
            patch.setattr(name, spy)
        time.sleep(0.7 * rank)  # long enough for the waiting rank to be probed
        assert total() == 2
    assert spy.mock_calls == []


def test_a_probe_does_not_keep_locals_alive(monkeypatch):
    probed, checked = threading.Event(), threading.Event()

    def hold_the_probe():
        if inside:
            probed.set()
            checked.wait()
        return ()

    def compute():
        x = torch.ones(1)
        time.sleep(0.1)  # for a probe that saw an earlier stack
        inside.append(True)
        probed.wait()
        return weakref.ref(x)

    inside = []
    monkeypatch.setattr(known_groups, "timeouts", hold_the_probe)
    left = compute()()
    checked.set()
    assert left is None


class Inheriting(dist.ProcessGroup):
    pass


class CallingSuper(dist.ProcessGroup):
    def allreduce(self, *args):
        return super().allreduce(*args)


class CallingTheBase(dist.ProcessGroup):
    def allreduce(self, *args):
        return dist.ProcessGroup.allreduce(self, *args)


@pytest.mark.world_size(2, device="cpu")
def test_subclasses_of_process_group_reach_its_methods(with_comms, rank):
    cpu, x = torch.device("cpu"), torch.ones(1)
    for kind in (Inheriting, CallingSuper, CallingTheBase):
        group = kind(rank, 2)
        group._register_backend(cpu, group.BackendType.GLOO, dist.group.WORLD._get_backend(cpu))
        group.allreduce([x]).wait()
    assert x.item() == 8


@pytest.mark.world_size(2, device="cpu")
def test_a_method_of_process_group_can_be_mocked(with_comms):
    with mock.patch.object(dist.ProcessGroup, "allreduce", autospec=True) as allreduce:
        dist.all_reduce(x := torch.ones(1))
    dist.all_reduce(x)
    assert (allreduce.call_count, x.item()) == (1, 2)
