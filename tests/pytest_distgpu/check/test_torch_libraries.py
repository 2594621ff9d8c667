"""torch's parallel libraries and ours pass by NCCL's rules, and the check sees each of them."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fsdp_lite
from pytest_distgpu import record_collectives

pytestmark = pytest.mark.world_size(2, device="cpu", strict=True)


@pytest.fixture
def model(with_comms):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 6))


def trains_alike(model, parallelize, expected_ops):
    """All ranks see the same batches, so a copy of the model is the reference."""
    batches = torch.randn(3, 4, 6)
    reference = copy.deepcopy(model)
    with record_collectives() as calls:
        wrapped = parallelize(model)
        for net in (reference, wrapped):
            optimizer = torch.optim.SGD(net.parameters(), 0.1)
            for batch in batches:
                optimizer.zero_grad()
                net(batch).square().mean().backward()
                optimizer.step()
        torch.testing.assert_close(wrapped(batches[0]) + 0, reference(batches[0]))
    assert {call.op for call in calls} >= expected_ops


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@pytest.mark.parametrize("option", ["", "find_unused_parameters", "static_graph"])
def test_ddp(model, option):
    options = {option: True} if option else {}
    trains_alike(model, lambda m: DistributedDataParallel(m, **options), {"all_reduce"})


def own_hook(group, bucket):
    work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


@pytest.mark.parametrize("hook", [default_hooks.allreduce_hook, own_hook])
def test_ddp_hooks(model, hook):
    def wrap(model):
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
        wrapped.register_comm_hook(None, hook)
        return wrapped

    trains_alike(model, wrap, {"all_reduce"})


def test_ddp_with_join(model, rank):
    wrapped = DistributedDataParallel(model)
    with wrapped.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            wrapped.zero_grad()
            wrapped(torch.ones(6)).sum().backward()
    assert model[2].bias.grad.tolist() == [1] * 6


@pytest.mark.parametrize("wrapper", ["FSDP", "DDP"])
def test_fsdp_lite(model, wrapper):
    trains_alike(model, getattr(fsdp_lite, wrapper), {"all_reduce"} if wrapper == "DDP" else set())


def test_a_ddp_hook_that_communicates_from_the_threads_of_gloo(model, rank):
    wrapped = DistributedDataParallel(model)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.SGD, lr=0.1)
    for _ in range(4):
        with record_collectives() as calls:
            wrapped(torch.full((4, 6), float(rank))).sum().backward()
        optimizer.step()
    optimizer.consolidate_state_dict()
    assert [call.op for call in calls] == ["all_reduce"] * 3


def test_a_callback_that_waits_in_a_thread_of_gloo(with_comms, rank):
    def again(first):
        return dist.all_reduce(first.value()[0], async_op=True).get_future().wait()[0]

    store = with_comms.group.get_group_store()
    if rank == 1:  # so that rank 0's callback cannot run at once
        store.wait(["chained"])
    second = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
    store.set("chained", "")
    assert second.wait().item() == 4


def test_fsdp1(model):
    def shard(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))

    trains_alike(model, shard, {"all_gather", "reduce_scatter_tensor"})


@pytest.mark.world_size(3, device="cpu", strict=True)
def test_fsdp2_with_uneven_shards(model):
    def shard(model):
        mesh = init_device_mesh("cpu", (3,))
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    trains_alike(model, shard, {"all_gather_into_tensor", "reduce_scatter_tensor"})


@pytest.mark.world_size(4, device="cpu", strict=True)
def test_tensor_parallelism_inside_fsdp2(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def shard(model):
        return fully_shard(tensor_parallel(model, mesh["tensor"]), mesh=mesh["data"])

    trains_alike(model, shard, {"all_reduce", "all_gather_into_tensor"})


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_distributed_checkpoint(with_comms, tmp_path, in_a_thread):
    mesh = init_device_mesh("cpu", (2,))
    whole = torch.arange(15.0).view(5, 3)
    state = {"weight": distribute_tensor(whole, mesh, [Shard(0)])}
    loaded = {"weight": distribute_tensor(torch.zeros(5, 3), mesh, [Shard(1)])}
    with record_collectives() as calls:
        if in_a_thread:
            saving = dcp.async_save(state, checkpoint_id=tmp_path, process_group=dist.new_group())
            dist.barrier()
            saving.result()
        else:
            dcp.save(state, checkpoint_id=tmp_path)
        dcp.load(loaded, checkpoint_id=tmp_path)
    assert isinstance(loaded["weight"], DTensor)
    assert loaded["weight"].full_tensor().equal(whole)
    assert {call.op for call in calls} >= {"gather", "scatter"}


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_a_compiled_step_traces_none_of_the_check(model, with_comms):
    def step(x):
        traced = funcol.all_reduce(x * 2, "sum", with_comms.group)
        dist.all_reduce(eager := traced + 1, async_op=True).wait()  # a graph break
        return eager * 2

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, backend=counter)
    with record_collectives() as calls:
        assert [compiled(torch.ones(1)).item() for _ in range(2)] == [20, 20]
    assert [call.op for call in calls] == ["all_reduce"] * 4
    assert counter.frame_count == 2
    assert not [c for c in torch._dynamo.convert_frame.input_codes.seen if "distgpu/_" in str(c())]

    def compile_ddp(model):
        return torch.compile(DistributedDataParallel(model), backend="aot_eager")

    trains_alike(model, compile_ddp, {"all_reduce"})
