"""A pytest plugin that fits the tests to a short visit to one GPU."""

import os

import pytest

LIMIT = 25  # seconds: starting CUDA and NCCL takes several, on a GPU that others share


def pytest_addoption(parser):
    parser.addoption("--short-limit", action="store_true", help=f"end a test after {LIMIT} s")


def pytest_configure(config):
    # With leases in common, the workers would take turns on the one GPU.
    if worker := getattr(config, "workerinput", {}).get("workerid"):
        os.environ["DISTGPU_LEASE_DIR"] += f"-{worker}"


def pytest_collection_modifyitems(config, items):
    for item in items if config.getoption("short_limit") else ():
        if mark := item.get_closest_marker("world_size"):
            limited = pytest.mark.world_size(*mark.args, **mark.kwargs | {"timeout": LIMIT})
            item.add_marker(limited, append=False)


@pytest.fixture(autouse=True)
def one_host(request, monkeypatch):
    """Lets NCCL see that ranks share a GPU, in the programs that are about that."""
    if request.node.name.startswith(("test_set_device_forgotten", "test_visible_devices_set_late")):
        monkeypatch.delenv("NCCL_HOSTID", raising=False)
