"""The stand-in for `nvidia-smi`, asked as accelerate, Lightning and torch ask the real one."""

import pytest

from pytest_distgpu._commands import nvidia_smi
from pytest_distgpu._core import simulation


@pytest.fixture
def ask(monkeypatch, capsys):
    monkeypatch.setenv(simulation.VARIABLE, simulation.Simulation(2, 24 << 30).encode())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")  # it is CUDA's, not NVML's
    return lambda *arguments: (nvidia_smi.main(list(arguments)), "".join(capsys.readouterr()))


@pytest.mark.parametrize(
    "arguments, answer",
    [
        (["--query-gpu=count,name", "--format=csv,noheader"], "2, Simulated GPU\n" * 2),
        (
            ["--query-gpu", "index, memory.total", "-i", "1"],
            "index, memory.total [MiB]\n1, 24576 MiB\n",
        ),
        (
            ["--query-gpu=memory.free,compute_cap", "--format=csv,nounits,noheader", "--id=0"],
            "24576, 9.0\n",
        ),
        (["--query-compute-apps=pid", "--format=csv,noheader"], ""),
    ],
)
def test_queries(ask, arguments, answer):
    assert ask(*arguments) == (0, answer)


def test_a_listed_uuid_selects_its_gpu(ask):
    first, second = ask("--list-gpus")[1].splitlines()
    assert first.startswith("GPU 0: Simulated GPU (UUID: GPU-")
    assert ask("-L", "-i", second.removesuffix(")").split()[-1]) == (0, f"{second}\n")


def test_the_plain_table(ask):
    status, table = ask()
    assert status == 0
    assert table.count("0MiB /  24576MiB") == 2
    assert "CUDA Version: 12.8" in table


def test_refusals(ask, monkeypatch):
    assert ask("-i", "2") == (6, "No devices were found\n")
    status, text = ask("--query-gpu=colour")
    assert (status, text.splitlines()[0]) == (2, 'Field "colour" is not a valid field to query.')
    monkeypatch.delenv(simulation.VARIABLE)
    assert ask("-L")[0] == 9
