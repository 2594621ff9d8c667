"""`run()` and `run_script()` take libraries from a template, where that changes nothing."""

import os
import sys

import imports_log
import pytest
import ranked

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


@pytest.mark.parametrize("turn", range(2))
def test_the_function_makes_its_own_imports(turn):
    def imported_here(comms):
        import heavy

        return os.getpid() == heavy.IMPORTED_BY

    assert run(imported_here, world_size=1) == [True]


def test_torchs_modules_are_learned_from_a_deadlock():
    def deadlock(comms):
        import torch.distributed.elastic.utils.data

        torch.distributed.recv(torch.ones(1), 1 - comms.rank)

    def is_imported(comms):
        return "torch.distributed.elastic.utils.data" in sys.modules

    assert run(is_imported, world_size=1) == [False]
    with pytest.raises(RankFailure, match="deadlock"):
        run(deadlock, world_size=2, device="cpu")
    assert run(is_imported, world_size=1) == [True]


@pytest.mark.parametrize("mode", ["a", "b"])
def test_a_variable_that_the_caller_sets(script, monkeypatch, mode):
    monkeypatch.setenv("CONFIGURED_MODE", mode)
    source = "import os, configured\nprint(configured.MODE, configured.IMPORTED_BY == os.getpid())"
    assert script(source) == [f"{mode} False"] * 2


def test_a_variable_that_the_script_sets(script):
    source = "import os\nos.environ['CONFIGURED_MODE'] = 'inside'\nimport configured"
    assert script(f"{source}\nprint(configured.MODE)") == ["inside"] * 2


def test_no_library_is_imported_ahead_of_a_module_of_the_user(script):
    helper = "import os\nos.environ['CONFIGURED_MODE'] = 'set'"
    assert script("import helper, configured\nprint(configured.MODE)", helper=helper) == ["set"] * 2


def test_each_rank_of_each_job_imports_the_users_modules(script):
    source, helper = "import helper\nprint(helper.X)", "import uuid\nX = uuid.uuid4()"
    assert len({*script(source, helper=helper), *script(source)}) == 4


def test_a_module_beside_the_script_outranks_a_library(script):
    assert script("import configured\nprint(configured.X)", configured="X = 1") == ["1"] * 2


def test_a_library_that_sys_path_now_finds_elsewhere(script, tmp_path, monkeypatch):
    for version in "12":
        (folder := tmp_path / version / "site-packages").mkdir(parents=True)
        (folder / "backend.py").write_text(f"X = {version}")
        monkeypatch.syspath_prepend(folder)
        assert script("from backend import X\nprint(X)") == [version] * 2


def test_a_job_meets_no_module_of_another_job_or_of_a_test(script):
    script("import lazy")
    source = "import configured, sys\nprint({'lazy', 'ranked', 'test_it'} & set(sys.modules))"
    assert script(source) == ["set()"] * 2


def test_a_variable_that_torch_reads_on_import(script, monkeypatch):
    source = "import logging, torch\nprint(logging.getLogger('torch.autograd').level)"
    before = script(source)
    monkeypatch.setenv("TORCH_LOGS", "+torch.autograd")
    assert script(source) == ["10"] * 2 != before
