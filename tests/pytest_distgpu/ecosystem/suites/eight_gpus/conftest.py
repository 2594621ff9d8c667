"""Only the count is made up. Leases, workers and ranks are real, and no test touches a device."""

from pytest_distgpu._launch.devices import choice, inventory

GPUS = tuple(choice.Gpu(str(index), str(index)) for index in range(8))
inventory.take = lambda: choice.Inventory(GPUS)
