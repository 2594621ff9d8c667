"""Stands in for two GPUs, in the pytest process alone."""

import os

from pytest_distgpu._launch.devices import choice, inventory

GPUS = tuple(choice.Gpu(str(index), str(index)) for index in range(2))
PROBLEM = os.environ.get("GPU_PROBLEM", "")
BACKENDS = frozenset({"gloo", "nccl"})
inventory.take = lambda: choice.Inventory(() if PROBLEM else GPUS, BACKENDS, False, PROBLEM)
