"""Stands in for four GPUs, in the pytest process alone."""

from pytest_distgpu._launch.devices import choice as devices
from pytest_distgpu._launch.devices import inventory

gpus = tuple(devices.Gpu(str(index), str(index)) for index in range(4))
inventory.take = lambda: devices.Inventory(gpus, frozenset({"gloo", "nccl"}))
