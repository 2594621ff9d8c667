"""Opens a group for the whole session."""

import os

import torch.distributed as dist

os.environ.setdefault("OWN_LOG", f"log-{os.environ['LOCAL_RANK']}")


def pytest_sessionstart():
    dist.init_process_group("gloo")


def pytest_runtest_teardown():
    dist.barrier()


def pytest_sessionfinish():
    dist.barrier()
    dist.destroy_process_group()
