import ctypes.util
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

from pytest_distgpu._core import torch_private
from pytest_distgpu._launch.devices import inventory
from pytest_distgpu._launch.devices.choice import Gpu

UUIDS = ["GPU-aa10", "GPU-aa21", "GPU-bb32", "GPU-cc43"]


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
    for name in ("ASAN", "DEV_DBG_ASAN"):
        monkeypatch.delenv(f"PYTORCH_TEST_WITH_{name}", raising=False)


@pytest.fixture
def stand_in(monkeypatch):
    def install(count, uuids=None, cuda=None, hip=None):
        monkeypatch.setattr(torch.cuda, "device_count", Mock(return_value=count))
        monkeypatch.setattr(torch_private, "gpu_uuids", lambda: uuids)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        return torch.cuda.device_count

    return install


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", []),
        ("-1", []),
        ("none", []),
        ("2,0", [2, 0]),
        (" 2 , +1,", [2, 1]),
        ("0,2,-1,1", [0, 2]),
        ("0,4,1", [0]),
        ("0,,1", [0]),
        ("1gpu2,2ampere", [1, 2]),
        ("1,2,01", []),
        ("1,GPU-cc43", [1]),
        ("GPU-cc43,GPU-aa10", [3, 0]),
        ("GPU-b,GPU-aa2", [2, 1]),
        ("GPU-b,GPU-aa,GPU-c", [2]),
        ("GPU-b,GPU-dd,GPU-c", [2]),
        ("GPU-b,GPU-bb32", []),
        ("GPU-b,0", [2]),
    ],
)
def test_visible_devices_are_read_as_torch_counts_them(value, expected, monkeypatch):
    gpus = inventory.parse_visible(value, UUIDS)
    assert [gpu.key for gpu in gpus] == [UUIDS[index] for index in expected]
    # A rank that is given the tokens finds the same GPUs under the same keys.
    assert inventory.parse_visible(",".join(gpu.token for gpu in gpus), UUIDS) == gpus

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: len(UUIDS))
    monkeypatch.setattr(torch.cuda, "_raw_device_uuid_nvml", lambda: UUIDS)
    assert torch.cuda._device_count_nvml() == len(gpus)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("7,3", ["7", "3"]),
        ("GPU-a,GPU-b,1", ["GPU-a", "GPU-b"]),
        ("MIG-a,MIG-GPU-b/1/0,GPU-c", ["MIG-a", "MIG-GPU-b/1/0"]),
        ("MIG-a,MIG-a", []),
    ],
)
def test_without_uuids_a_token_is_its_own_key(value, expected):
    assert inventory.parse_visible(value, None) == tuple(Gpu(name, name) for name in expected)


def test_this_machine():
    found = inventory.take()
    assert len(found.gpus) == torch.cuda.device_count()
    assert "gloo" in found.backends
    assert ("nccl" in found.backends) == torch.distributed.is_nccl_available()
    assert ("mpi" in found.backends) == torch.distributed.is_mpi_available()


def test_gpus_are_counted_once_for_each_value_of_the_variable(stand_in, monkeypatch):
    device_count = stand_in(4, UUIDS)
    for _ in range(2):
        assert inventory.take().gpus == tuple(Gpu(str(i), UUIDS[i]) for i in range(4))
    assert device_count.call_count == 1
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-c")
    assert inventory.take().gpus == (Gpu("GPU-c", "GPU-cc43"),)


def test_the_count_of_torch_is_the_limit(stand_in, monkeypatch):
    stand_in(2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6,7")
    assert inventory.take().gpus == (Gpu("5", "5"), Gpu("6", "6"))


def test_mig_ids_are_counted_in_another_process(stand_in, monkeypatch, tmp_path):
    device_count = stand_in(2, UUIDS, cuda="12.8")
    (tmp_path / "torch.py").write_text("class cuda:\n    device_count = lambda: 1\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    assert inventory.take().gpus == (Gpu("MIG-a", "MIG-a"),)
    assert not device_count.called


def test_rocm_variables(stand_in, monkeypatch):
    stand_in(2, hip="6.4")
    assert inventory.showing_only(["2", "0"]) == {"CUDA_VISIBLE_DEVICES": "2,0"}
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2,0")
    assert inventory.take().gpus == (Gpu("2", "6"), Gpu("0", "4"))
    for name, value in inventory.showing_only(["0"]).items():
        monkeypatch.setenv(name, value)
    assert inventory.take().gpus == (Gpu("0", "4"),)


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
