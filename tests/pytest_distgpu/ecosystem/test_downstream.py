"""Our wheel, in a new environment, under a package that builds on it."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def call(*command, cwd):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.DEVNULL)


@pytest.fixture(scope="module")
def installed(make_suite):
    suite = make_suite({})
    home = suite.path.parent / "an environment"
    shutil.copytree(ROOT / "examples" / "downstream", suite.path, dirs_exist_ok=True)
    for project in (ROOT, suite.path):
        call(
            sys.executable, "-m", "hatchling", "build", "-twheel", "-d", home / "dist", cwd=project
        )
    shutil.rmtree(suite.path / "src")
    call(sys.executable, "-m", "venv", "--without-pip", home, cwd=home)
    python = home / "bin" / "python"
    wheels = sorted((home / "dist").glob("*.whl"))
    pip = (sys.executable, "-m", "pip", "--python", python)
    call(*pip, "install", "--no-index", "--no-deps", *wheels, cwd=home)
    # torch is too large to install again. Our own editable install does not come along with it.
    (site,) = home.glob("lib/*/site-packages")
    borrowed = {sysconfig.get_path("purelib"), *(p for p in sys.path if "site-packages" in p)}
    (site / "borrowed.pth").write_text("\n".join(sorted(borrowed)))
    suite.env["PYTEST_PLUGINS"] = "suite_recorder"
    return suite, python, wheels


def test_the_wheel_holds_both_typed_packages_and_nothing_else(installed):
    names = zipfile.ZipFile(installed[2][1]).namelist()
    assert {"pytest_distgpu/py.typed", "fsdp_lite/py.typed"} <= set(names)
    tops = {name.partition("/")[0] for name in names if "dist-info" not in name}
    assert tops == {"pytest_distgpu", "fsdp_lite", "_distgpu_autoload.py"}


def test_by_entry_point(installed):
    suite, python, _ = installed
    where = suite.run("-c", "import fsdp_lite; print(fsdp_lite.__file__)", command=[python])
    assert "an environment" in where.output
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "", "CUDA_VISIBLE_DEVICES": ""}
    run = suite.run(command=[python, "-m", "pytest"], env=env)
    assert sorted(run.statuses.values()) == ["passed"] * 3 + ["skipped"], run.output


SHARDED = """
import torch

import fsdp_lite
from pytest_distgpu import run

def wrap(comms):
    return type(fsdp_lite.FSDP(torch.nn.Linear(2, 2))).__module__

def test_it():
    assert {place!r} in fsdp_lite.__file__
    assert run(wrap, world_size=1) == [fsdp_lite.FSDP.__module__]
"""


@pytest.mark.parametrize("place", ["dist-packages", "project"])
def test_run_takes_no_installed_module_for_a_test_file(installed, make_suite, place):
    """pytest rewrites the asserts of all that comes with a plugin, wherever it imports it from."""
    _, python, wheels = installed
    suite = make_suite(SHARDED.format(place=place))
    with zipfile.ZipFile(wheels[1]) as wheel:  # as Debian has it, or as a checkout does
        members = [n for n in wheel.namelist() if place != "project" or "dist-info" not in n]
        wheel.extractall(suite.path.parent / place, members)
    suite.env["PYTHONPATH"] += f":{suite.path.parent / 'dist-packages'}"
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "", "PYTEST_PLUGINS": "suite_recorder"}
    suite.run("test_it.py", command=[python, "-m", "pytest"], env=env).assert_all_passed(1)


def test_by_name_the_gpu_job_fails_without_gpus(installed):
    suite, python, _ = installed
    args = ("-p", "distgpu", "-p", "meshkit", "--distgpu-missing-gpu=fail", "-m", "gpu")
    run = suite.run(*args, command=[python, "-m", "pytest"], env={"CUDA_VISIBLE_DEVICES": ""})
    assert "needs 4 GPUs, found 0" in run["test_training_on_gpus"].message
