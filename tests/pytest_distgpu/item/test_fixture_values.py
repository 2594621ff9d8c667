"""Fixtures that run in the pytest process arrive whole, with their effects, or fail the test."""

import json
from pathlib import Path

import pytest

SUITE = Path(__file__).parent / "suites" / "values"

REFUSED = {
    "gives_none": "'gives_none' gives None",
    "needs_none": "'gives_none' gives None",
    "gives_mock": "(at ['client']): a copy of a mock",
    "patches": "'patches' patches 'detect_encoding'",
    "patches_dict": "'patches_dict' patches a dict",
    "monkeypatches": "'monkeypatches' patches '__version__'",
    "assigns_to_library": "patches json.detect_encoding",
    "assigns_mock": "sets test_effects.storage.delete, which cannot be pickled",
    "assigns_lock": "sets test_effects.storage.lock, which cannot be pickled",
    "freezes": "'freezes' patches",
    "sets_dtype": "'sets_dtype' changes torch's default dtype",
    "sets_precision": "changes torch's matmul precision",
    "enters_mode": "changes torch's dispatch or function modes",
    "assigns_to_class": "Linear.extra_repr",
    "assigns_setting": "patches torch.hub.READ_DATA_CHUNK",
    "adds_hook": "_global_forward_hooks",
    "records": "gives an empty list",
    "captures_logs": "adds a StreamHandler to a logger",
    "logs_to_file": "adds a FileHandler to a logger",
    "gives_log": "gives what a log handler writes to",
    "patches_what_it_imports": "patches colorsys.rgb_to_hls",
    "opens_group": "changes torch's default process group",
}
LATE_SETTINGS = "import warnings; warnings.warn('old', DeprecationWarning, 2); dry_run = False"


@pytest.fixture(scope="module")
def suite(make_suite):
    files = {"refused.json": json.dumps(list(REFUSED)), "late_settings.py": LATE_SETTINGS}
    return make_suite(SUITE).write(files)


@pytest.fixture(scope="module")
def run(suite):
    return suite.run(dynamo=True)


def assert_names_the_ways_out(test):
    assert "pytest_distgpu.per_rank" in test.text
    assert "pytest_distgpu.once" in test.text


def test_values_and_effects_arrive(run):
    failing = ("test_refused", "test_records", "test_distributed", "test_undone")
    failing += ("TestMixed::test_refused",)
    sound = {name: status for name, status in run.statuses.items() if not name.startswith(failing)}
    assert list(sound.values()) == ["passed"] * 28, run.output


def test_effects_are_taken_back_in_reused_ranks(suite):
    suite.run("--distgpu-reuse", "-k", "carried", dynamo=True).assert_all_passed(8)


@pytest.mark.parametrize("name", REFUSED)
def test_an_effect_that_cannot_be_carried_fails_the_test(run, name):
    test = run[f"test_refused[{name}]"]
    assert test.status == "error in setup"
    assert REFUSED[name] in test.text
    assert "_pytest/fixtures.py" not in test.text
    assert_names_the_ways_out(test)


@pytest.mark.parametrize(
    "name, place",
    [("private_setting", "tempfile._text_openflags"), ("setting_in_an_object", ".sort_keys")],
)
def test_a_setting_that_only_its_teardown_shows_is_an_error_then(run, name, place):
    test = run[f"test_undone[{name}]"]
    assert test.status == "error in teardown"
    assert f"{place} until its teardown" in test.text
    assert_names_the_ways_out(test)


def test_a_fixture_that_could_not_be_watched_fails_only_distributed_tests(run):
    test = run["TestMixed::test_refused_unwatched"]
    assert "looking for one raised ZeroDivisionError" in test.text
    assert_names_the_ways_out(test)


def test_the_body_does_not_run_without_its_patch(run):
    assert run["test_distributed"].status == "failed"
    assert "fixture 'remove' patches 'remove'" in run["test_distributed"].text
    assert_names_the_ways_out(run["test_distributed"])
    assert (run.path / "test_mixed.py").exists()


def test_a_teardown_cannot_miss_what_the_test_recorded(run):
    test = run["test_records_for_the_teardown"]
    assert test.status == "error in teardown"
    assert "the test changed calls.calls in a copy" in test.text
    assert_names_the_ways_out(test)


def test_a_test_cannot_miss_what_a_thread_of_the_fixture_recorded(run):
    test = run["test_records_in_the_pytest_process"]
    assert test.status == "error in teardown"
    assert "server.1 changed in the pytest process during the test" in test.text
    assert_names_the_ways_out(test)
