"""The harness is out of the reach of what tests patch."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest

import pytest_distgpu
from pytest_distgpu._core import channel, isolation
from pytest_distgpu._rank import exits

SUITES = Path(__file__).parent / "suites"
PATCHES = ["freezegun", "time_machine", "pyfakefs", "mocks"]


@pytest.fixture(scope="module")
def run(make_suite):
    plugins = ["-p", "pyfakefs.pytest_plugin", "-p", "pytest_socket"]
    return make_suite(SUITES / "patches.py").run(*plugins, "--distgpu-timeout=60")


@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize("test", ["test_sound", "test_run"])
def test_sound_code_passes_under_a_patch(run, test, patch):
    assert run[f"{test}[{patch}]"].status == "passed", run[f"{test}[{patch}]"].text


@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize(
    ("test", "said"),
    [("test_mismatch", "reduce op"), ("test_deadlock", "deadlock")],
)
def test_a_fault_is_found_under_a_patch(run, test, said, patch):
    outcome = run[f"{test}[{patch}]"]
    assert [report["outcome"] for report in outcome.reports] == ["passed", "failed", "passed"]
    assert said in outcome.message.lower()


@pytest.mark.parametrize("patch", PATCHES)
def test_the_timeout_runs_under_a_patch(run, patch):
    assert "timed out after 0.3 s" in run[f"test_overrun[{patch}]"].message  # in whichever phase


@pytest.mark.parametrize(
    "test", ["test_fs", "test_fs_of_the_module", "test_sockets_off", "test_run_with_sockets_off"]
)
def test_the_plugins_that_patch_work(run, test):
    assert run[test].status == "passed", run[test].text


def test_no_module_of_the_harness_holds_a_module_that_tests_patch():
    shared = []
    for found in pkgutil.walk_packages(pytest_distgpu.__path__, "pytest_distgpu."):
        module = importlib.import_module(found.name)
        if module not in (isolation, pytest_distgpu._core):
            assert module.__builtins__["__import__"] is isolation._import, found.name
            shared += [
                f"{found.name}.{name}"
                for name, value in vars(module).items()
                if isinstance(value, types.ModuleType)
                and value.__name__ in isolation.COPIED + isolation.RELOADED
            ]
    assert shared == []


def test_a_copied_function_calls_copies(tmp_path):
    with mock.patch("os.mkdir") as mkdir, mock.patch("os.stat") as stat:
        channel.os.makedirs(tmp_path / "a" / "b")
    assert (mkdir.call_count, stat.call_count, (tmp_path / "a" / "b").is_dir()) == (0, 0, True)


def test_data_and_exceptions_are_shared():
    assert channel.os.environ is os.environ
    with pytest.raises(json.JSONDecodeError):
        isolation._import("json").loads("{")


def test_what_the_harness_sets_reaches_the_test(monkeypatch):
    monkeypatch.setattr(os, "sep", os.sep)
    monkeypatch.setattr(exits.os, "sep", "|")
    assert os.sep == "|"


def test_a_pickle_may_name_a_module_that_has_a_copy():
    load = eval("lambda data: pickle.loads(data)", vars(channel).copy())
    assert load(b"csubprocess\nPopen\n.") is sys.modules["subprocess"].Popen
    assert cloudpickle.loads(cloudpickle.dumps(channel.os)) is channel.os


def test_a_module_that_a_test_made_python_forget_is_not_loaded_twice(monkeypatch):
    kind = channel.Channel
    monkeypatch.delitem(sys.modules, channel.__name__)
    assert importlib.import_module(channel.__name__).Channel is kind


@pytest.mark.parametrize("folder", [".venv", "./lib", "."])
def test_other_packages_below_an_entry_of_the_path_load_as_usual(tmp_path, folder):
    (tmp_path / folder / "theirs").mkdir(parents=True)
    (tmp_path / folder / "theirs/inner.py").write_text("import os")
    code = f"""if True:
        import os, sys, pytest_distgpu
        sys.path.insert(0, os.path.join(os.getcwd(), {folder!r}))
        import theirs.inner
        assert theirs.inner.os is os
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
