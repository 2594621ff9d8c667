"""`run()` and `run_script()` take libraries from a template, where that changes nothing."""

import os
import sys

import imports_log
import pytest
import ranked
import torch

from pytest_distgpu import RankFailure, run, run_script


@pytest.fixture
def script(tmp_path):
    def write_and_run(source, *args, **modules):
        for name, text in {"script": source, **modules}.items():
            (tmp_path / f"{name}.py").write_text(text)
        outputs = run_script(tmp_path / "script.py", *args, world_size=2)
        return [output.stdout.strip() for output in outputs]

    return write_and_run


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_library_that_the_function_refers_to(nodes):
    def look(comms):
        return ranked.LOCAL_RANK, os.getpid() == ranked.IMPORTED_BY

    assert run(look, world_size=2 * nodes, nodes=nodes) == [(0, False), (1, False)] * nodes
    with open(os.path.join(os.path.dirname(imports_log.__file__), "imports.log")) as log:
        assert len(log.readlines()) == 3  # here, and for each local rank


def test_a_module_of_a_subclass_is_the_ranks_own():
    class Lazy(type(ranked)):
        pass

    ranked.__class__ = Lazy
    assert run(lambda comms: ranked.LOCAL_RANK, world_size=2) == [0, 1]


def test_an_import_that_the_function_starts_with():
    def imported_here(comms):
        import lazy

        return os.getpid() == lazy.IMPORTED_BY

    assert run(imported_here, world_size=2) == [False, False]


def test_a_later_import_is_learned_from_a_deadlock():
    def deadlock(comms):
        print("first")
        import configured  # noqa: F401

        torch.distributed.recv(torch.ones(1), 1 - comms.rank)

    with pytest.raises(RankFailure, match="deadlock"):
        run(deadlock, world_size=2)
    assert run(lambda comms: "configured" in sys.modules, world_size=2) == [True, True]


@pytest.mark.parametrize("mode", ["a", "b"])
def test_a_variable_that_the_caller_sets(monkeypatch, mode):
    def read(comms):
        import configured

        return configured.MODE

    monkeypatch.setenv("CONFIGURED_MODE", mode)
    assert run(read, world_size=2) == [mode] * 2


@pytest.mark.parametrize("turn", range(2))
def test_a_variable_that_the_function_sets(turn):
    def read(comms):
        os.environ["CONFIGURED_MODE"] = "inside"
        import configured

        return configured.MODE

    assert run(read, world_size=2) == ["inside"] * 2


def test_a_module_beside_a_script(script):
    source = "import os, helper\nprint(helper.PID == os.getpid(), helper.RANK)"
    helper = "import os\nPID, RANK = os.getpid(), os.environ['RANK']"
    assert script(source, helper=helper) == ["False 0", "False 1"]


def test_a_module_that_was_edited(script):
    for value in ("1", "22"):
        assert script("import helper\nprint(helper.X)", helper=f"X = {value}") == [value] * 2


@pytest.mark.parametrize(
    "helper, printed",
    [
        ("print('hello', end=' ')\nX = 1", "hello 1"),
        ("import argparse\nX = argparse.ArgumentParser().parse_known_args()[1]", "['given']"),
        ("import torch\ntorch.manual_seed(5)\nX = 1", "1"),
        ("import torch.distributed as dist\nX = dist.is_initialized()", "False"),
        ("import atexit\natexit.register(print, 'bye')\nX = 1", "1\nbye"),
    ],
    ids=["prints", "parses arguments", "seeds", "asks for the group", "has an exit handler"],
)
def test_a_module_that_each_rank_must_import(script, helper, printed):
    source = "import os, helper\nassert helper.PID == os.getpid()\nprint(helper.X)"
    assert (
        script(source, "given", helper=f"import os\nPID = os.getpid()\n{helper}") == [printed] * 2
    )


def test_a_data_file_that_was_edited(script, tmp_path):
    helper = "import pathlib\nX = pathlib.Path(__file__).with_name('data').read_text()"
    (tmp_path / "data").write_text("1")
    assert script("import helper\nprint(helper.X)", helper=helper) == ["1"] * 2
    (tmp_path / "data").write_text("22")
    assert script("import helper\nprint(helper.X)") == ["22"] * 2


def test_a_working_directory_that_was_changed(script, tmp_path, monkeypatch):
    (tmp_path / "helper.py").write_text("import os\nX = os.path.abspath('.')")
    for directory in (tmp_path, tmp_path.parent):
        monkeypatch.chdir(directory)
        assert script("import helper\nprint(helper.X)") == [str(directory)] * 2


def test_a_file_that_is_written_on_import(script, tmp_path):
    script("import helper", helper="with open(__file__ + '.log', 'a') as log: log.write('x')")
    script("import helper")
    assert (tmp_path / "helper.py.log").read_text() == "xxxx"


def test_what_a_module_writes_to_stderr(tmp_path):
    (tmp_path / "helper.py").write_text("import sys\nprint('old', file=sys.stderr)")
    (tmp_path / "script.py").write_text("import helper")
    assert run_script(tmp_path / "script.py", world_size=1)[0].stderr == "old\n"


def test_no_library_is_imported_ahead_of_a_module_that_ranks_import(script):
    source = "import helper, configured\nprint(configured.MODE)"
    helper = "import os\nprint('mode', end=' ')\nos.environ['CONFIGURED_MODE'] = 'set'"
    assert script(source, helper=helper) == ["mode set"] * 2
    assert script(source) == ["mode set"] * 2


@pytest.mark.parametrize("variable", ["CONFIGURED_MODE"])
def test_a_variable_that_a_helper_sets(variable):
    def configure():
        os.environ[variable] = "helped"
        import configured

        return configured.MODE

    assert run(lambda comms: configure(), world_size=1) == ["helped"]


def test_what_a_module_changes_reaches_no_other_job(script):
    source = "import helper, torch\nprint(torch.get_default_dtype())"
    helper = "import torch\ntorch.set_default_dtype(torch.float64)"
    assert script(source, helper=helper) == ["torch.float64"] * 2
    assert run(lambda comms: torch.get_default_dtype(), world_size=1) == [torch.float32]
