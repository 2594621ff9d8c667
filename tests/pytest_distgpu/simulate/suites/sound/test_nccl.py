"""What NCCL accepts, and what it refuses at the call."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

pytestmark = pytest.mark.world_size(2, backend="nccl", timeout=60)


@pytest.fixture
def nccl(with_comms):
    with with_comms.device:
        yield


def filled(value, *shape, **options):
    return torch.full(shape or (2,), value, **{"dtype": torch.float32, **options})


def test_backend(with_comms, rank):
    assert dist.get_backend() == with_comms.backend == "nccl"
    assert with_comms.device == torch.device("cuda", rank)
    assert torch.cuda.device_count() == 2


@pytest.mark.parametrize("backend", ["nccl", None])
def test_own_group(rank, backend):
    dist.init_process_group(backend, device_id=torch.device("cuda", rank))
    mesh = init_device_mesh("cuda", (1, 2), mesh_dim_names=("dp", "tp"))
    x = filled(1, device="cuda")
    dist.all_reduce(x, group=mesh.get_group("tp"))
    dist.barrier()
    assert (x.get_device(), x.tolist()) == (rank, [2, 2])
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("op", "dtype", "expected"),
    [
        (dist.ReduceOp.AVG, torch.bfloat16, 1.5),
        (dist.ReduceOp.AVG, torch.int64, 1),
        (dist.ReduceOp.SUM, torch.float8_e4m3fn, 3),
        (dist.ReduceOp.SUM, torch.bool, 1),
        (dist.ReduceOp.PRODUCT, torch.float16, 2),
        ("premul", torch.float32, 0.75),
    ],
    ids=["avg", "avg_int", "float8", "bool", "product", "premul"],
)
def test_reductions(nccl, rank, op, dtype, expected):
    x = filled(rank + 1).to(dtype)
    dist.all_reduce(x, dist._make_nccl_premul_sum(0.25) if op == "premul" else op)
    assert x.float().tolist() == [expected] * 2


def test_premul_sum_holds_no_buffer(nccl):
    before = torch.cuda.memory_allocated()
    dist.all_reduce(filled(1), dist._make_nccl_premul_sum(filled(0.5, 1)))
    assert torch.cuda.memory_allocated() == before


def test_a_graph_replays_its_collectives(nccl, rank):
    x, graph = filled(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + rank
        dist.all_reduce(y)
        dist.all_reduce(y, async_op=True).wait()
    for value in 1, 2:
        x.fill_(value)
        graph.replay()
        assert y.tolist() == [4 * value + 2] * 2


def test_rooted(nccl, rank):
    x, parts = filled(rank + 1), [filled(0), filled(0)]
    dist.reduce(x, 1)
    dist.gather(x, parts if rank == 0 else None, 0)
    dist.scatter(x, parts[::-1] if rank == 0 else None, 0)
    assert x.tolist() == [[3, 3], [1, 1]][rank]


def test_uneven_lists(nccl, rank):
    gathered = [filled(0, 1), filled(0, 2)]
    dist.all_gather(gathered, filled(rank + 1, rank + 1))
    received = [filled(0, rank + 1), filled(0, rank + 1)]
    dist.all_to_all(received, [part * (rank + 1) for part in gathered])
    dist.reduce_scatter(own := filled(0, rank + 1), gathered)
    assert torch.cat([*received, own]).tolist() == [[1, 2, 2], [2, 2, 4, 4, 4, 4]][rank]


def test_stacked(nccl, rank):
    whole, part = filled(0, 2, 1, 2), filled(rank + 1, 1, 2)
    dist.all_gather_into_tensor(whole, part)
    dist.reduce_scatter_tensor(part, whole)
    assert part.tolist() == [[2 * rank + 2] * 2]


def test_all_to_all_single(nccl, rank):
    received = filled(0, 2 * rank + 2, 1)
    dist.all_to_all_single(received, filled(rank, 3, 1), [rank + 1] * 2, [1, 2])
    assert received.flatten().tolist() == [[0, 1], [0, 0, 1, 1]][rank]


def test_coalescing(nccl, with_comms):
    tensors = [filled(1, 1), filled(2, 2)]
    with dist._coalescing_manager(device=with_comms.device):
        for x in tensors:
            dist.all_reduce(x)
    assert torch.cat(tensors).tolist() == [2, 4, 4]


@pytest.mark.parametrize("shift", [0, 1], ids=["to_itself", "ring"])
def test_batch_has_one_handle(nccl, rank, shift):
    peer, received = (rank + shift) % 2, filled(9)
    calls = [dist.P2POp(dist.irecv, received, peer), dist.P2POp(dist.isend, filled(rank), peer)]
    (handle,) = dist.batch_isend_irecv(calls)
    handle.wait()
    handle.wait()
    assert received.tolist() == [peer, peer]


def test_async_calls_run_in_order(nccl):
    x = filled(1)
    handles = [dist.all_reduce(x, async_op=True) for _ in range(4)]
    assert (
        handles[-1].get_future().then(lambda done: done.value()[0] + 1).wait().tolist() == [17] * 2
    )
    assert all(handle.is_completed() for handle in handles)


def test_async_call_does_not_block(nccl, rank):
    host, x = dist.new_group(backend="gloo"), filled(1)
    dist.all_reduce(x)
    if rank == 1:
        dist.barrier(host)
    handle = dist.all_reduce(x, async_op=True)
    if rank == 0:
        assert not handle.is_completed()
        with pytest.raises(dist.DistBackendError, match="operation timeout"):
            handle.wait(datetime.timedelta(milliseconds=1))
        dist.barrier(host)
    handle.wait()
    assert x.tolist() == [4, 4]


def test_synchronize_ends_calls(nccl):
    x = filled(1)
    for _ in range(2):
        dist.all_reduce(x, async_op=True)
        torch.cuda.synchronize()
    assert x.tolist() == [4, 4]


def test_calls_are_counted(nccl, with_comms):
    before = with_comms.group._get_sequence_number_for_group()
    dist.all_reduce(filled(1))
    assert with_comms.group._get_sequence_number_for_group() == before + 1


def test_many_cpu_calls_beside_nccl():
    dist.init_process_group("cpu:gloo,cuda:nccl")
    parts = [torch.empty(1), torch.empty(1)]
    for _ in range(300):  # gloo's threads need the GIL to free each input
        dist.all_gather(parts, torch.ones(1))
    assert torch.cat(parts).tolist() == [1, 1]


def test_objects(with_comms, rank):
    dist.all_gather_object(found := [None, None], {"rank": rank})
    assert found == [{"rank": 0}, {"rank": 1}]


def test_profile(nccl):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(filled(1, 3))
    events = [
        (e.name, e.input_shapes) for e in profile.events() if e.name[:5] in ("nccl:", "gloo:")
    ]
    assert events == [("nccl:all_reduce", [[3]])]


def test_sync_batch_norm(with_comms, rank):
    torch.manual_seed(0)
    whole, weights = torch.randn(5, 3, 2, requires_grad=True), torch.randn(5, 3, 2)
    own = slice(0, 2) if rank == 0 else slice(2, 5)
    plain, synced = nn.BatchNorm1d(3), nn.SyncBatchNorm(3).cuda()
    (plain(whole) * weights).sum().backward()
    part = whole[own].detach().cuda().requires_grad_()
    (synced(part) * weights[own].cuda()).sum().backward()
    dist.all_reduce(synced.weight.grad)
    found = [part.grad, synced.weight.grad, synced.running_mean, synced.running_var]
    expected = [whole.grad[own], plain.weight.grad, plain.running_mean, plain.running_var]
    torch.testing.assert_close([each.cpu() for each in found], expected)


@pytest.mark.filterwarnings("ignore:rank 1 allocates on cuda")
@pytest.mark.world_size(2, backend="gloo", device="cuda")
def test_gloo_takes_gpu_tensors(with_comms):
    x = filled(1, device=0)  # and lets ranks share a GPU
    doubled = dist.all_reduce(x, async_op=True).get_future().then(lambda done: done.value()[0] * 2)
    assert (doubled.wait().get_device(), doubled.wait().tolist()) == (0, [4, 4])


@pytest.mark.world_size(2, device="cpu")
def test_cpu_ranks_see_no_gpu(with_comms):
    assert not torch.cuda.is_available()
    with pytest.raises(RuntimeError, match="No CUDA GPUs are available"):
        torch.ones(1).cuda()


@pytest.mark.world_size(2, backend="nccl", check=False)
def test_refused_at_the_call(with_comms):
    x = filled(1, 2, 2, device="cuda")
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(x.cpu())
    with pytest.raises(ValueError, match="Tensors must be contiguous"):
        dist.all_reduce(x[:, 0])
    with pytest.raises(ValueError, match=r"Cannot use ReduceOp\.BOR with NCCL"):
        dist.all_reduce(x.int(), dist.ReduceOp.BOR)
    with pytest.raises(TypeError, match="not supported for NCCL process group: Short"):
        dist.broadcast(x.short(), 0)
    with pytest.raises(RuntimeError, match="does not support recvAnysource"):
        dist.irecv(x)
    with pytest.raises(RuntimeError, match="NCCL does not support all_reduce with sparse"):
        dist.all_reduce(x.to_sparse())


@pytest.mark.world_size(2, backend="gloo", device="cuda", check=False)
def test_gloo_reduces_a_sparse_gpu_tensor(with_comms):
    x = torch.eye(2, device=with_comms.device).mul(with_comms.rank + 1).to_sparse()
    dist.all_reduce(x)
    assert x.is_cuda
    assert x.to_dense().tolist() == [[3, 0], [0, 3]]


@pytest.mark.world_size(2, backend="nccl")
def test_polling_orders_the_host(with_comms):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(1, device=with_comms.device)
        handle = dist.all_reduce(x, async_op=True)
    while not handle.is_completed():
        pass
    assert x.item() == 2


@pytest.mark.world_size(4, backend="nccl", timeout=60)
def test_groups_of_one_name_that_are_never_used(with_comms, rank):
    members = [rank % 2, rank % 2 + 2]
    assert dist.get_process_group_ranks(dist.new_group(members)) == members
    dist.barrier()


def test_a_side_stream_is_held_up_alone(nccl, rank):
    """Rank 1 joins the collective only once rank 0 has gone past it."""
    host, x, side = dist.new_group(backend="gloo"), filled(1), torch.cuda.Stream()
    dist.all_reduce(x)
    if rank == 1:
        dist.barrier(host)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(x)
    assert filled(1).sum().item() == 2
    if rank == 0:
        dist.barrier(host)
    torch.cuda.current_stream().wait_stream(side)
    assert (x + 1).tolist() == [5, 5]


def test_a_message_follows_the_call_that_fills_it(nccl, rank):
    x = filled(rank)
    if rank == 0:
        dist.irecv(x, 1)
        dist.isend(x, 1).synchronize()
        x.zero_()
    else:
        dist.send(x, 0)
        dist.recv(x.zero_(), 0)
        assert x.tolist() == [1, 1]


def test_the_backend_has_the_surface_of_the_real_one(monkeypatch):
    nccl, limit = dist.ProcessGroupNCCL, datetime.timedelta(seconds=10)
    backend = nccl(dist.HashStore(), 0, 1, timeout=limit)
    assert (backend.options._timeout, backend.options.backend) == (limit, "nccl")
    assert nccl.Options()._timeout == dist.constants.default_pg_nccl_timeout == 60 * limit
    assert (nccl.NCCL_CTA_POLICY_ZERO, backend._is_initialized()) == (2, False)
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "maybe")
    with pytest.raises(RuntimeError, match="Invalid value for environment variable"):
        nccl(dist.HashStore(), 0, 1)


def test_no_rank_can_leave_while_another_is_connecting(rank, tmp_path, monkeypatch):
    def connect_slowly(*args, connect=dist.ProcessGroupGloo.__init__):
        connect(*args)
        time.sleep(0.2 * rank)
        (tmp_path / f"connected-{rank}").touch()

    monkeypatch.setattr(dist.ProcessGroupGloo, "__init__", connect_slowly)
    dist.init_process_group("nccl")
    assert len(list(tmp_path.glob("connected-*"))) == 2


def test_inductor_may_extend_the_timeout(with_comms):
    dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(datetime.timedelta(seconds=1))
    dist.all_reduce(x := torch.ones(1, device=with_comms.device))
    assert x.item() == 2
