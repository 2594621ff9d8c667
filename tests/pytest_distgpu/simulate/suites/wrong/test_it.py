"""Programs that fail, hang or race on GPUs, and those that cannot be simulated."""

import contextlib
import threading

import pytest
import torch
import torch.distributed as dist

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


@two_ranks
def test_cuda_graph(with_comms):
    with contextlib.suppress(Exception):
        torch.cuda.CUDAGraph()


@one_gpu
def test_other_thread():
    def add():
        with torch.cuda.stream(torch.cuda.Stream()):
            x.add_(1)  # line: second other_thread

    x = torch.ones(4, device="cuda")  # line: first other_thread
    (thread := threading.Thread(target=add)).start()
    thread.join()


@one_gpu
def test_graph_in_a_thread():
    (thread := threading.Thread(target=torch.cuda.CUDAGraph)).start()
    thread.join()


@one_gpu
def test_graph_pool():
    torch.cuda.graph_pool_handle()


@one_gpu
def test_runtime_call():
    host = torch.ones(1)
    torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())


@one_gpu
def test_shared_event():
    torch.cuda.Event(interprocess=True).ipc_handle()


@one_gpu
def test_custom_kernel():
    library = torch.library.Library("suite", "FRAGMENT")
    library.define("fused(Tensor x) -> Tensor")
    library.impl("fused", torch.neg, "CUDA")
    torch.ops.suite.fused(torch.ones(1, device="cuda"))


@one_gpu
def test_cuda_only_operator():
    torch._fused_dropout(torch.ones(4, device="cuda"), 0.5)


@one_gpu
def test_driver_call():
    torch.cuda.current_blas_handle()


@one_gpu
def test_compile():
    torch.compile(lambda x: x + 1)(torch.ones(1, device="cuda"))
