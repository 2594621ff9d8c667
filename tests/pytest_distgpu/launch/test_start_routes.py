"""Whatever happened before the first test, ranks are sound and the summary says why."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from pytest_distgpu._plugin import earlier_imports

SUITES = Path(__file__).parent / "suites"


@pytest.fixture(scope="module")
def project(make_suite):
    return lambda name: make_suite(SUITES / name).write({"threaded.py": SUITES / "threaded.py"})


@pytest.fixture(scope="module")
def spoiled(project):
    return project("spoilers").run()


@pytest.mark.parametrize("name", ["test_clean", "test_thread", "test_reads", "test_copies"])
def test_ranks_are_sound_beside_a_module_that_spoils_a_fork(spoiled, name):
    assert spoiled[name].status == "passed", spoiled[name].text


def test_a_spoiled_fork_does_not_fail_the_run(spoiled):
    spoiled.assert_all_passed(4)


@pytest.mark.parametrize(
    "words",
    [
        "start: fresh (thread 'holder' is running)\n",
        "ranks import the tests (test_copies.py reads the whole environment on import)",
        "a template for each rank\n",
    ],
)
def test_the_summary_says_what_spoiled_the_fork(spoiled, words):
    assert words in spoiled.output


@pytest.mark.parametrize(
    "name, args, reason",
    [
        ("openmp", [], "(native threads"),
        ("conftest_reads", [], "(conftest.py reads WORLD_SIZE on import)"),
        ("plugin_reads", ["-psite-packages.early"], "(site-packages reads RANK on import)"),
    ],
    ids=["openmp", "conftest", "plugin loaded before ours"],
)
def test_what_rules_out_the_fork(project, name, args, reason):
    run = project(name).run(*args)
    run.assert_all_passed(1)
    assert f"start: fresh {reason}" in run.output


def test_so_does_a_module_of_the_users_that_was_imported_unwatched(pytestconfig):
    said = earlier_imports.rank_read(pytestconfig, ["pytest", __name__])
    assert f"{__name__} was imported before this plugin could see" in said


def test_what_a_script_imported_ahead_of_pytest_is_watched(monkeypatch):
    monkeypatch.setattr(earlier_imports, "_cached_read", lambda config, names, files: names)
    monkeypatch.setitem(sys.modules, "early", SimpleNamespace(__file__="/site-packages/early.py"))
    for main, watched in [("/work/run_tests.py", ["early"]), ("/venv/bin/pytest", None)]:
        monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=main))
        assert earlier_imports.rank_read(None, ["__main__", "early", "pytest"]) == watched


def test_an_earlier_plugin_is_watched_once_for_each_version_of_it(tmp_path, monkeypatch):
    file = tmp_path / "site-packages" / "plugin.py"
    file.parent.mkdir()
    file.touch()
    monkeypatch.setitem(sys.modules, "plugin", SimpleNamespace(__file__=str(file)))
    run = mock.Mock(return_value=SimpleNamespace(stdout=b"a banner\nnull\n"))
    monkeypatch.setattr(earlier_imports.subprocess, "run", run)
    kept = {}
    config = SimpleNamespace(cache=SimpleNamespace(get=kept.get, set=kept.__setitem__))
    for _ in range(2):
        assert earlier_imports.rank_read(config, ["pytest", "plugin"]) is None
    run.assert_called_once()
    os.utime(file, (0, 0))
    run.side_effect = OSError
    assert "could not be watched" in earlier_imports.rank_read(config, ["pytest", "plugin"])


@pytest.fixture(scope="module")
def passing(project):
    hinted = SUITES.parents[1] / "item" / "suites" / "fixtures" / "test_reads_rank.py"
    return project("open_file").write({"data": "abc", "test_reads_rank.py": hinted}).run()


def test_each_rank_has_its_own_place_in_a_file_opened_on_import(passing):
    assert passing["test_reads_on"].status == "passed", passing.output
    assert "start: fork" in passing.output


def test_a_fixture_that_reads_its_rank_does_not_fail_a_forked_run(passing):
    passing.assert_all_passed(2)


@pytest.fixture(scope="module")
def forked(project):
    return project("template").run("-o", "distgpu_preload=colorsys")


@pytest.mark.parametrize(
    "name, status",
    [
        ("test_unmarked_work_does_not_reach_ranks", "passed"),
        ("test_imports", "passed"),
        ("test_learned", "passed"),
        ("test_kills_the_template", "failed"),
        ("test_after", "passed"),
    ],
)
def test_the_template_learns_and_is_replaced_when_lost(forked, name, status):
    assert forked[name].status == status, forked.output


def test_the_summary_says_that_the_template_was_lost(forked):
    assert "start: fresh (the first template was lost)" in forked.output


def test_a_preload_that_does_not_exist(make_suite):
    run = make_suite("def test(with_comms): pass").run("-o", "distgpu_preload=no_such_module")
    assert "distgpu_preload names 'no_such_module'" in run["test"].message


def test_a_module_may_keep_torchs_functions_that_open_a_group(make_suite):
    source = """
        import pytest
        from torch.distributed.distributed_c10d import rendezvous

        @pytest.mark.world_size(1)
        def test_it(tmp_path):
            _, rank, size = next(rendezvous(f"file://{tmp_path}/store", 0, 1))
            assert (rank, size) == (0, 1)
    """
    make_suite(source).run("--distgpu-start=fresh").assert_all_passed(1)
