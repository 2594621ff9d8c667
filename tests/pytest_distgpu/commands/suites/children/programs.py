"""What the ranks of a job do. `python programs.py NAME` is one rank, as a launcher starts it."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist


def sound(rank):
    x = torch.full((256,), rank + 1.0, device="cuda")
    for _ in range(3):
        dist.broadcast(x, 1)
    dist.all_reduce(x)
    assert x[0].item() == 4
    assert "nccl" in dist.get_backend()


def mismatch(rank):
    op = dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM  # gloo does not mind
    dist.all_reduce(torch.ones(4, device="cuda"), op)  # line: mismatch


def mismatch_in_backward(rank):
    x = torch.ones(1, device="cuda", requires_grad=True)
    x.register_hook(lambda grad: mismatch(rank))
    x.sum().backward()


def deadlock(rank):
    dist.recv(torch.ones(1, device="cuda"), 1 - rank)  # line: deadlock
    torch.cuda.synchronize()


def deserter(rank):
    if rank == 1:
        dist.all_reduce(torch.ones(1, device="cuda"))  # line: deserted
        torch.cuda.synchronize()


def both_send_first(rank):
    x = torch.ones(1, device="cuda")
    sending = dist.isend(x, 1 - rank)  # line: send
    dist.recv(torch.ones_like(x), 1 - rank)
    sending.wait()


def no_wait(rank):
    x = torch.ones(4, device="cuda")
    work = dist.all_reduce(x, async_op=True)
    with contextlib.suppress(BaseException):
        x.sum()  # line: no wait
    work.wait()


def stream_race(rank=0):
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()), contextlib.suppress(BaseException):
        x.add_(1)  # line: race


def unsupported(rank):
    if rank == 1:
        torch.cuda.MemPool()
    sound(rank)


def own_error(rank):
    if rank == 0:
        raise ValueError("the program's own")
    sound(rank)


def exits_with_an_error(rank):
    if rank == 0:
        dist.destroy_process_group()
        raise SystemExit(3)
    sound(rank)


def spike(rank):
    torch.empty((rank + 1) << 20, dtype=torch.uint8, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    sound(rank)


def lingers(rank):
    sound(rank)
    Path(f"pid-{os.getpid()}").touch()
    time.sleep(600)  # line: lingers


def as_rank(rank, program, store):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    program(rank)
    dist.destroy_process_group()


def new_store():
    return os.path.join(tempfile.mkdtemp(dir=os.getcwd()), "store")


def start(program, ranks=(0, 1), store=None):
    """Forks a job, which is far quicker than to start interpreters."""
    fork, store = multiprocessing.get_context("fork"), store or new_store()
    processes = [fork.Process(target=as_rank, args=(rank, program, store)) for rank in ranks]
    for process in processes:
        process.start()
    return processes


def finish(processes):
    """A launcher that minds no failure."""
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


if __name__ == "__main__":
    if "RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        globals()[sys.argv[1]](dist.get_rank())
        dist.destroy_process_group()
    else:
        for name in sys.argv[1:]:
            finish(start(globals()[name]))
