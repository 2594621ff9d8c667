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
    assert tops == {"pytest_distgpu", "fsdp_lite"}


def test_by_entry_point(installed):
    suite, python, _ = installed
    where = suite.run("-c", "import fsdp_lite; print(fsdp_lite.__file__)", command=[python])
    assert "an environment" in where.output
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "", "CUDA_VISIBLE_DEVICES": ""}
    run = suite.run(command=[python, "-m", "pytest"], env=env)
    assert sorted(run.statuses.values()) == ["passed"] * 3 + ["skipped"], run.output


def test_by_name_the_gpu_job_fails_without_gpus(installed):
    suite, python, _ = installed
    args = ("-p", "distgpu", "-p", "meshkit", "--distgpu-missing-gpu=fail", "-m", "gpu")
    run = suite.run(*args, command=[python, "-m", "pytest"], env={"CUDA_VISIBLE_DEVICES": ""})
    assert "needs 4 GPUs, found 0" in run["test_training_on_gpus"].message
