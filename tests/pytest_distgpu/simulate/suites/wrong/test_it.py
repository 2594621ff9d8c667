"""Programs that fail, hang or race on GPUs, and those that cannot be simulated."""

import contextlib
import io
import os
import threading
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed import fsdp
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

two_ranks = pytest.mark.world_size(2, backend="nccl", timeout=60)
one_gpu = pytest.mark.gpu


@two_ranks
def test_set_device_forgotten():
    dist.init_process_group("nccl")
    dist.all_reduce(torch.ones(1).cuda())


@two_ranks
def test_set_device_forgotten_after_a_barrier():
    dist.init_process_group("nccl")
    dist.barrier()
    dist.broadcast(torch.ones(1).cuda(), 0)


@two_ranks
def test_cpu_tensor(with_comms):
    dist.all_reduce(torch.ones(1))


@two_ranks
def test_model_left_on_cpu(with_comms):
    torch.nn.Linear(1, 1)(torch.ones(1, device=with_comms.device))


@two_ranks
def test_no_such_device(with_comms):
    torch.ones(1, device=torch.cuda.device_count())


@two_ranks
def test_numpy(with_comms):
    torch.ones(1, device=with_comms.device).numpy()


@two_ranks
def test_mismatch(with_comms):
    dist.all_reduce(torch.ones(1 + with_comms.rank, device=with_comms.device))


@two_ranks
def test_both_receive(with_comms):
    dist.recv(torch.ones(1, device=with_comms.device), 1 - with_comms.rank)


@two_ranks
def test_wait_forgotten(with_comms):
    x = torch.ones(1, device=with_comms.device)
    dist.all_reduce(x)
    handle = dist.all_reduce(x, async_op=True)
    x += 1
    handle.wait()


@one_gpu
def test_read_before_write_ends():
    x = torch.ones(4, device="cuda")  # line: first read_before_write_ends
    with torch.cuda.stream(torch.cuda.Stream()):
        x[1:].sum()  # line: second read_before_write_ends


@one_gpu
def test_write_before_read_ends():
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()  # line: first write_before_read_ends
    x.zero_()  # line: second write_before_read_ends


@one_gpu
def test_event_recorded_too_early():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        early = side.record_event()
        x = torch.ones(4, device="cuda")  # line: first event_recorded_too_early
    early.wait()
    x.tolist()  # line: second event_recorded_too_early


@one_gpu
def test_download_is_not_awaited():
    x = torch.ones(4, device="cuda")
    host = x.to("cpu", non_blocking=True)  # line: first download_is_not_awaited
    host.numpy()  # line: second download_is_not_awaited


@one_gpu
def test_pinned_buffer_is_refilled():
    host = torch.ones(4).pin_memory()
    host.cuda(non_blocking=True)  # line: first pinned_buffer_is_refilled
    host.zero_()  # line: second pinned_buffer_is_refilled


@two_ranks
def test_collective_on_a_side_stream(with_comms):
    x, side = torch.ones(4, device=with_comms.device), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        dist.all_reduce(x)  # line: first collective_on_a_side_stream
    with contextlib.suppress(Exception):
        x.sum()  # line: second collective_on_a_side_stream


@one_gpu
def test_freed_while_in_use():
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()  # line: first freed_while_in_use
    del x
    torch.zeros(4, device="cuda")  # line: second freed_while_in_use


@one_gpu
def test_download_is_saved():
    x = torch.ones(4, device="cuda")
    state = {"x": x.to("cpu", non_blocking=True)}  # line: first download_is_saved
    torch.save(state, io.BytesIO())  # line: second download_is_saved


@one_gpu
def test_offloaded_layer_is_used():
    layer = torch.nn.Linear(2, 2, False, "cuda")
    layer.to("cpu", non_blocking=True)  # line: first offloaded_layer_is_used
    layer(torch.ones(2))  # line: second offloaded_layer_is_used


@one_gpu
def test_running_mean_is_read():
    layer, side = torch.nn.BatchNorm1d(2).cuda(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        layer(torch.ones(2, 2, device="cuda"))  # line: first running_mean_is_read
    layer.running_mean.cpu()  # line: second running_mean_is_read


@one_gpu
def test_race_is_caught():
    x = torch.ones(4, device="cuda")  # line: first race_is_caught
    with contextlib.suppress(BaseException), torch.cuda.stream(torch.cuda.Stream()):
        x.sum()  # line: second race_is_caught


@one_gpu
def test_layer_on_a_side_stream():
    layer = torch.nn.Linear(2, 2, False, "cuda")  # line: first layer_on_a_side_stream
    with torch.cuda.stream(torch.cuda.Stream()):
        layer(torch.ones(2, device="cuda"))  # line: second layer_on_a_side_stream


@one_gpu
def test_race_in_another_library():
    import careless

    careless.total(torch.ones(4, device="cuda"))


@one_gpu
def test_race_in_an_allowed_library():
    import forgiven

    assert forgiven.total(torch.ones(4, device="cuda")) == 4


@pytest.mark.world_size(1, device="cuda", strict=False)
def test_race_without_strict():
    test_read_before_write_ends()


@two_ranks
def test_race_in_torch(with_comms):
    layer, offload = torch.nn.Linear(4, 4), fsdp.CPUOffload(offload_params=True)
    model = fsdp.FullyShardedDataParallel(layer, device_id=with_comms.device, cpu_offload=offload)
    scaler = ShardedGradScaler()
    scaler.scale(model(torch.ones(1, 4, device="cuda")).sum()).backward()
    scaler.unscale_(types.SimpleNamespace(param_groups=[{"params": list(model.parameters())}]))


@two_ranks
def test_checkpoint_lands_on_another_ranks_gpu(with_comms, tmp_path):
    if with_comms.rank == 0:
        torch.save(torch.ones(1, device="cuda"), tmp_path / "saved")
    dist.barrier()
    torch.load(tmp_path / "saved")  # line: load


@two_ranks
def test_visible_devices_set_late(rank):
    torch.cuda.init()
    os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
    test_set_device_forgotten()


@one_gpu
def test_bare_backend():
    dist.ProcessGroupNCCL(dist.HashStore(), 0, 1).allreduce([torch.ones(1, device="cuda")])


@one_gpu
def test_flight_recorder():
    torch._C._distributed_c10d._dump_nccl_trace()


@two_ranks
def test_memory_pool(with_comms):
    with contextlib.suppress(Exception):
        torch.cuda.MemPool()


@one_gpu
def test_other_thread():
    def add():
        with torch.cuda.stream(torch.cuda.Stream()):
            x.add_(1)  # line: second other_thread

    x = torch.ones(4, device="cuda")  # line: first other_thread
    (thread := threading.Thread(target=add)).start()
    thread.join()


@one_gpu
def test_pool_in_a_thread():
    (thread := threading.Thread(target=torch.cuda.MemPool)).start()
    thread.join()


@one_gpu
def test_runtime_call():
    torch.cuda.cudart().cudaStreamCreate(0)


@one_gpu
def test_gpu_time():
    torch.cuda._sleep(10**9)
    assert not torch.cuda.current_stream().query()


@one_gpu
def test_extension(tmp_path):
    from torch.utils.cpp_extension import load_inline

    load_inline("fused", "", cuda_sources="// none", build_directory=str(tmp_path))


@one_gpu
def test_symmetric_memory():
    import torch.distributed._symmetric_memory as symmetric

    symmetric.empty(4, device="cuda")


@one_gpu
def test_half_fft():
    torch.fft.rfft(torch.ones(4, dtype=torch.float16, device="cuda"))


@one_gpu
def test_shared_event():
    torch.cuda.Event(interprocess=True).ipc_handle()


@one_gpu
def test_cuda_only_operator():
    torch._fused_dropout(torch.ones(4, device="cuda"), 0.5)


@one_gpu
def test_driver_call():
    torch.cuda.current_blas_handle()
