"""Opens a store of its own on import."""

import os

import torch.distributed as dist

env = os.environ
STORE = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), 3, env["RANK"] == "0")


def test_own_store(rank):
    dist.init_process_group("gloo", store=STORE, rank=rank, world_size=3)
    dist.barrier()
