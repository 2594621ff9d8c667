import ctypes.util
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from pytest_distgpu._core import torch_private
from pytest_distgpu._launch.devices import hardware, inventory
from pytest_distgpu._launch.devices.choice import Gpu

UUIDS = ["aa10", "bb21"]
TORCH = """
import os, sys, time, types
open(os.path.join(os.path.dirname(__file__), f"probe-{{os.getpid()}}"), "w").close()
print("{{ a library's banner", end="")
class cuda:
    def init(): {init}
    def device_count(): return len({uuids})
    def get_device_properties(index): return types.SimpleNamespace(uuid={uuids}[index])
"""


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    for name in ("ASAN", "DEV_DBG_ASAN"):
        monkeypatch.delenv(f"PYTORCH_TEST_WITH_{name}", raising=False)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """Stands in for a driver, and for the probe's torch. `install` returns a count of probes."""

    def install(uuids=UUIDS, init="pass", hip=None):
        (tmp_path / "torch.py").write_text(TORCH.format(uuids=uuids, init=init))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(inventory, "_DRIVER_FILES", [__file__])
        monkeypatch.setattr(torch.version, "cuda", None if hip else "13.0")
        monkeypatch.setattr(torch.version, "hip", hip)
        return lambda: len(list(tmp_path.glob("probe-*")))

    monkeypatch.setattr(hardware, "current", hardware.Hardware())
    inventory._ask_driver.cache_clear()
    yield install
    inventory._ask_driver.cache_clear()


def test_this_machine():
    found = inventory.take()
    assert len(found.gpus) == torch.cuda.device_count() or found.gpu_problem
    assert "gloo" in found.backends
    assert ("nccl" in found.backends) == torch.distributed.is_nccl_available()
    assert ("mpi" in found.backends) == torch.distributed.is_mpi_available()


def test_a_child_is_asked_once_for_each_value_of_the_variable(driver, monkeypatch):
    probes = driver()
    monkeypatch.setattr(torch.cuda, "device_count", Mock(side_effect=AssertionError("used NVML")))
    for _ in range(2):
        assert inventory.take().gpus == (Gpu("0", "GPU-aa10"), Gpu("1", "GPU-bb21"))
    assert probes() == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    assert [gpu.token for gpu in inventory.take().gpus] == ["1", "0"]
    assert probes() == 2


@pytest.mark.parametrize("hidden_by", ["no driver", "", "-1"])
def test_no_child_is_asked_where_there_can_be_no_gpu(driver, monkeypatch, hidden_by):
    probes = driver()
    if hidden_by == "no driver":
        monkeypatch.setattr(inventory, "_DRIVER_FILES", ["/dev/no-such-driver"])
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden_by)
    found = inventory.take()
    assert (found.gpus, found.gpu_problem, probes()) == ((), "", 0)


@pytest.mark.parametrize(
    "visible, uuids, expected",
    [
        (" 5 , 6,-1,7", UUIDS, [("5", "GPU-aa10"), ("6", "GPU-bb21")]),
        ("GPU-aa,GPU-b", UUIDS, [("GPU-aa", "GPU-aa10"), ("GPU-b", "GPU-bb21")]),
        ("MIG-a,MIG-b", ["aa10"], [("MIG-a", "MIG-a")]),
        ("7,3", ["", ""], [("7", "7"), ("3", "3")]),
        ("7,3", ["00", "00"], [("7", "7"), ("3", "3")]),
    ],
)
def test_each_gpu_keeps_the_entry_that_named_it(driver, monkeypatch, visible, uuids, expected):
    driver(uuids)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert inventory.take().gpus == tuple(Gpu(*names) for names in expected)


@pytest.mark.parametrize(
    "init, problem",
    [
        (
            "raise RuntimeError('driver is\\n too old')",
            "torch cannot start CUDA: driver is too old",
        ),
        ("sys.exit('no luck')", "starting CUDA ended its process with code 1: no luck"),
        ("time.sleep(60)", "starting CUDA took more than 2 s"),
    ],
)
def test_gpus_that_torch_cannot_use_are_not_counted(driver, monkeypatch, init, problem):
    driver(init=init)
    if "sleep" in init:
        monkeypatch.setattr(inventory, "_PROBE_LIMIT", 2)
    found = inventory.take()
    assert (found.gpus, found.gpu_problem) == ((), problem)


def test_a_cpu_build_beside_a_driver_is_named(driver, monkeypatch):
    probes = driver()
    monkeypatch.setattr(torch.version, "cuda", None)
    assert inventory.take().gpu_problem.endswith("was built without CUDA")
    assert probes() == 0


def test_rocm_variables(driver, monkeypatch):
    driver(hip="6.4")
    both = {"CUDA_VISIBLE_DEVICES": "2,0", "HIP_VISIBLE_DEVICES": "2,0"}
    assert inventory.showing_only(["2", "0"]) == both
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,0")
    assert [gpu.token for gpu in inventory.take().gpus] == ["2", "0"]


@pytest.mark.parametrize("count", [0, 3])
def test_a_template_counts_gpus_without_nvml(monkeypatch, count):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    monkeypatch.setattr(torch.cuda, "_cached_device_count", None)
    plain = torch.cuda._device_count_nvml
    with torch_private.gpus_counted_as(count):
        assert (torch.cuda.is_available(), torch.cuda.device_count()) == (count > 0, count)
    assert torch.cuda._device_count_nvml is plain


@pytest.mark.parametrize("name", ["PYTORCH_TEST_WITH_ASAN", "PYTORCH_TEST_WITH_DEV_DBG_ASAN"])
@pytest.mark.parametrize(("value", "expected"), [("1", True), (" True", True), ("0", False)])
def test_asan_variables(name, value, expected, monkeypatch):
    monkeypatch.setenv(name, value)
    assert inventory.asan() is expected
    assert inventory.take().asan is expected


def test_a_loaded_asan_runtime_is_noticed_without_torch():
    if not (runtime := ctypes.util.find_library("asan")):
        pytest.skip("needs libasan")
    code = (
        "import sys; from pytest_distgpu._launch.devices import inventory;"
        "print(inventory.asan(), 'torch' in sys.modules)"
    )
    env = {**os.environ, "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True, timeout=60)
    assert output.split() == ["True", "False"]
