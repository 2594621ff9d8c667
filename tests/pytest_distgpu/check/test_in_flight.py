"""The tensors of an async call are out of bounds until it is waited for."""

import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

on_gloo = pytest.mark.world_size(2, device="cpu")


def read_late(comms):
    x = torch.ones(4)
    work = dist.all_reduce(x, async_op=True)
    time.sleep(0.1)  # the call is over by now
    assert (x * 2).tolist() == [4] * 4
    work.wait()


def test_the_report_gives_the_call_and_the_access(failure, line_of):
    report = failure(read_late)
    assert report.summary.startswith("missing wait(): rank ")
    assert " reads the output of all_reduce before waiting for it" in report.summary
    call, access = (line for line in report.splitlines() if line.startswith("The "))
    assert call.endswith(line_of(read_late, "all_reduce"))
    assert access.startswith("The access, mul, at ")
    assert access.endswith(line_of(read_late, "x * 2"))


def in_backward(source, target):
    leaf = torch.ones(4, requires_grad=True)
    leaf.register_hook(lambda gradient: gradient + target)
    leaf.sum().backward()


def in_inference(source, target):
    with torch.inference_mode():
        torch.nn.functional.linear(target, torch.ones(1, 4))


def in_a_dtensor(source, target):
    DTensor.from_local(target, init_device_mesh("cpu", (2,))).sum()


READS, WRITES = "reads the output", "writes the output"
ACCESSES = {
    "view": (lambda source, target: target.view(2, 2).T[1, 1].item(), READS),
    "tolist": (lambda source, target: target.tolist(), READS),
    "index": (lambda source, target: target[torch.tensor([3])], READS),
    "list": (lambda source, target: torch.cat([source, target]), READS),
    "backward": (in_backward, READS),
    "inference": (in_inference, READS),
    "dtensor": (in_a_dtensor, READS),
    "out": (lambda source, target: torch.ones(4, out=target), WRITES),
    "other group": (lambda source, target: dist.all_reduce(target, group=dist.new_group()), WRITES),
    "input": (lambda source, target: source[:1].zero_(), "writes the input"),
    "free": (lambda source, target: source.untyped_storage().resize_(0), "frees the input"),
}


@pytest.mark.parametrize("kind", ACCESSES)
def test_an_access_after_a_dropped_handle(failure, kind):
    access, words = ACCESSES[kind]

    def body(comms):
        source, target = torch.ones(4), torch.ones(4)
        dist.all_to_all_single(target, source, async_op=True)
        access(source, target)

    assert f"{words} of all_to_all_single before waiting" in failure(body).summary


def run_backward_directly(loss):
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((loss,), (torch.ones(()),), False, False, (), True, True)


@pytest.mark.parametrize(
    "where", ["node", "later node", "hook", "callback", "afterwards", "after the engine"]
)
def test_a_call_that_backward_starts(failure, where):
    def body(comms):
        leaf, x = torch.ones(4, requires_grad=True), torch.ones(4)
        queue_callback = torch.autograd.Variable._execution_engine.queue_callback
        for passes in range(2 if where == "later node" else 1, 0, -1):
            last = passes == 1
            early = leaf * (x if "node" in where and last else 2)  # its backward reads x
            late = early + 1
            late.register_hook(lambda _: works.append(dist.all_reduce(x, async_op=True)))
            if where == "callback":
                late.register_hook(lambda _: queue_callback(lambda: x.sum()))
            if where == "hook":
                leaf.register_hook(lambda gradient: gradient + x)
            run_backward_directly(late.sum()) if "engine" in where else late.sum().backward()
            if where.startswith("after"):
                x.sum()
            works.pop().wait()

    works = []
    assert "reads the output of all_reduce" in failure(body).summary


def test_a_call_that_outlasts_inference_mode(failure):
    def body(comms):
        with torch.inference_mode():
            dist.all_reduce(x := torch.ones(1), async_op=True)
        x.item()

    assert "reads the output of all_reduce" in failure(body).summary


def keys():
    return torch._C._dispatch_tls_local_include_set()


@on_gloo
def test_operators_are_left_alone_while_no_call_is_in_flight(with_comms):
    idle, seen = keys(), []
    work = dist.all_reduce(x := torch.ones(1), async_op=True)
    assert keys() != idle
    work.wait()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model.module.bias.register_hook(lambda _: seen.append(keys()))
    model(x).sum().backward()
    assert [keys(), *seen] == [idle, idle]
    assert sys.getprofile() is None


@on_gloo
def test_a_call_in_flight_makes_nothing_recompile(with_comms):
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    double(torch.ones(1))
    work = dist.all_reduce(torch.ones(1), async_op=True)
    watching = keys()
    assert double(torch.ones(1)).item() == 2
    assert (len(graphs), keys()) == (1, watching)
    assert torch.cond(torch.tensor(True), torch.neg, torch.abs, (torch.ones(1),)).item() == -1
    work.wait()


@on_gloo
def test_replacing_data_that_something_else_holds_frees_nothing(with_comms):
    parameter = torch.nn.Parameter(torch.ones(2))
    whole = parameter.data
    work = dist.all_reduce(whole, async_op=True)
    parameter.data = torch.zeros(2)
    work.wait()
    assert whole.tolist() == [2, 2]


@pytest.mark.world_size(2, device="cpu", strict=True)
def test_nccl_keeps_the_memory_of_a_message(with_comms, rank):
    x = torch.full((1 << 16,), 1.0 - rank)
    if rank == 0:
        work = dist.isend(x, 1)
        x.data = torch.empty(1)  # as Megatron frees an activation
        torch.zeros(1 << 16)
        work.wait()
    else:
        time.sleep(0.05)
        dist.recv(x, 0)
        assert x.eq(1).all()


def test_a_receive_does_not_stand_for_the_wait_of_a_collective(failure):
    def body(comms):
        comms.group.allreduce([x := torch.ones(1)])
        dist.recv(torch.ones(1), 0) if comms.rank else dist.send(torch.ones(1), 1)
        x.item()

    assert "reads the output of all_reduce" in failure(body).summary


def poll(work, x):
    while not work.is_completed():
        time.sleep(0.001)


def poll_a_future(work, x):
    future = work.get_future()
    while not future.done():
        time.sleep(0.001)
    x.clone()


def collect_a_future(work, x):
    torch.futures.collect_all(futures := [work.get_future()]).wait()
    x.clone()
    assert futures[0].done()


def test_taking_the_future_is_not_yet_the_wait(failure):
    def body(comms):
        future = dist.all_reduce(x := torch.ones(1), async_op=True).get_future()
        x.item()
        future.wait()

    assert "reads the output of all_reduce" in failure(body).summary


WAITS = {
    "wait": lambda work, x: work.wait(),
    "future": lambda work, x: work.get_future().then(lambda _: x.mul_(1)).wait(),
    "future alone": lambda work, x: work.get_future().wait(),
    "polled future": poll_a_future,
    "all futures": collect_a_future,
    "polling": poll,
    "barrier": lambda work, x: dist.barrier(),
    "later call": lambda work, x: dist.barrier(async_op=True).wait(),
}


@on_gloo
@pytest.mark.parametrize("wait", WAITS)
def test_each_way_of_waiting_is_sound(with_comms, wait):
    work = dist.all_reduce(x := torch.ones(1), async_op=True)
    WAITS[wait](work, x)
    x.clone()
    work.wait()
    assert x.item() == 2


@on_gloo
def test_other_parts_views_and_inputs_may_be_used(with_comms, rank):
    table, source, gathered = torch.ones(3, 4), torch.ones(2), torch.zeros(2, 2)
    own = gathered[rank].fill_(rank)
    works = [
        dist.all_reduce(table[1, :2], async_op=True),
        dist.all_to_all_single(target := torch.ones(2), source, async_op=True),
        dist.broadcast(sent := torch.ones(1), 0, async_op=True),
        dist.all_gather(list(gathered), own, async_op=True),
    ]
    table[:, 2:].add_(1)
    views = [target.view(1, 2).T, target.detach(), *target.chunk(2), torch.zeros_like(target)]
    with torch.inference_mode():
        views += [target.reshape(2, 1), target.float(), target.new_ones(1)]
    assert source.sum() == 2
    assert own.tolist() == [rank] * 2
    assert rank or sent.item() == 1
    assert funcol.all_reduce(source, "sum", dist.new_group()).tolist() == [2, 2]
    for work in works:
        work.wait()
    assert table[1].tolist() == [2] * 4


@on_gloo
def test_torchs_transforms_work_while_a_call_is_open(with_comms):
    work = dist.all_reduce(torch.ones(1), async_op=True)
    assert torch.func.vmap(torch.func.grad(torch.sin))(torch.zeros(2)).tolist() == [1, 1]
    assert torch.ones(2).to_sparse().sum() == 2
    with torch._subclasses.FakeTensorMode():
        assert (torch.ones(2) + 1).shape == (2,)
    work.wait()


@on_gloo
def test_an_index_or_a_mask_uses_only_the_elements_that_it_selects(with_comms):
    grid, inner = torch.ones(5, 2)[1:], torch.tensor([2, 1])
    mask = torch.tensor([[False], [True], [True], [False]])
    works = [dist.all_reduce(edge, async_op=True) for edge in (grid[0], grid[-1])]
    grid[inner] += 1
    grid.index_add_(0, inner, grid.index_select(0, inner))
    grid.scatter_add_(0, inner[None], grid.gather(0, inner[None]))
    assert grid.take(inner + 2).tolist() == [8, 8]
    assert torch.nn.functional.embedding(inner, grid).sum() == 24
    grid.masked_fill_(mask, 7)
    assert grid[inner[:0]].numel() == 0
    with pytest.raises(IndexError, match="out of bounds"):
        grid[inner + 9]
    for work in works:
        work.wait()
    assert grid[:, 0].tolist() == [2, 7, 7, 2]
