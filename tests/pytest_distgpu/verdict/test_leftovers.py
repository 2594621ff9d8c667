"""What a test leaves behind is judged alike on every start route."""

import gzip
from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"

STATUSES = {
    "test_sound": "passed",
    "test_thread_as_error": "failed",
    "test_thread": "passed",
    "test_joined_thread": "failed",
    "test_thread_of_a_test_that_skips": "skipped",
    "test_thread_beside_an_expected_failure": "xfailed",
    "test_finalizer": "failed",
    "test_unclosed_file": "failed",
    "test_full_disk": "failed",
    "test_closing_hangs": "passed",
    "test_run": "failed",
    "test_slow_import": "passed",
}
SAMPLE = ["test_sound", "test_thread_as_error"]
# The options, the environment and the tests of each. Spawn imports torch for every rank.
ROUTES = {
    "fork": ([], {}, list(STATUSES)),
    "reuse": (["--distgpu-reuse"], {}, ["test_sound", "test_finalizer", "test_full_disk"]),
    "fresh": (["--distgpu-start=fresh"], {}, [name for name in STATUSES if name != "test_run"]),
    "ranks import": ([], {"SERVER": "1", "SLOW_IMPORT": "2.1"}, [*SAMPLE, "test_slow_import"]),
    "spawn": (["--distgpu-start=spawn"], {"SERVER": "1"}, SAMPLE),
}


@pytest.fixture(scope="module")
def on(make_suite, tmp_path_factory):
    runs = {}

    def run(route):
        if route not in runs:
            options, env, names = ROUTES[route]
            tests = ["test_a_plain.py::test_plain", *(f"test_it.py::{name}" for name in names)]
            temporary = tmp_path_factory.mktemp("temporary")
            env = {**env, "TMPDIR": str(temporary)}
            runs[route] = make_suite(SUITES / "leftovers").run(
                *options, *tests, "--distgpu-timeout=60", env=env
            )
            runs[route].left = sorted(path.name for path in temporary.iterdir())
        return runs[route]

    return run


@pytest.mark.parametrize(
    "route, name", [(route, name) for route, (*_, names) in ROUTES.items() for name in names]
)
def test_status(on, route, name):
    assert on(route)[name].status == STATUSES[name], on(route)[name].text


@pytest.mark.parametrize("route", ROUTES)
def test_buffered_text_is_written_once(on, route):
    path = on(route).path
    assert sorted((path / "rows.txt").read_text().splitlines()) == ["header", "rank 0", "rank 1"]
    assert (path / "own1.txt").read_text() == "row\n"
    assert gzip.decompress((path / "own1.gz").read_bytes()) == b"row\n"


@pytest.mark.parametrize("route", ROUTES)
def test_importing_again_leaves_no_temporary_directory(on, route):
    assert [name for name in on(route).left if not name.startswith("pytest-of-")] == []


@pytest.mark.parametrize(
    "name, message",
    [
        (
            "test_thread_as_error",
            "PytestUnhandledThreadExceptionWarning: Exception in thread saver on rank 0: "
            "OSError: the checkpoint was lost",
        ),
        ("test_run", "Exception in thread saver on ranks 0-1: OSError"),
        ("test_finalizer", "on ranks 0-1: ValueError: in __del__"),
        ("test_unclosed_file", "ResourceWarning: unclosed file"),
        ("test_thread_of_a_test_that_skips", "the checkpoint was lost"),
        ("test_full_disk", "File too large"),
    ],
)
def test_the_report_gives_the_error(on, name, message):
    assert message in on("fork")[name].message


def test_a_thread_that_fails_during_the_test_is_reported_with_its_error(on):
    assert "OSError: the checkpoint was lost" in on("fork")["test_joined_thread"].text


def test_an_xfail_of_another_error_does_not_cover_that_of_a_thread(on):
    teardown = on("fork")["test_thread_beside_an_expected_failure"].reports[-1]
    assert (teardown["outcome"], teardown["xfail"]) == ("failed", False)
    assert "the checkpoint was lost" in teardown["message"]


def test_without_a_filter_it_is_one_warning_of_the_test(on):
    run = on("fork")
    summary = run.output.partition("warnings summary")[2]
    assert "test_it.py::test_thread\n" in summary
    warning = f"test_it.py:{run.line('save')}: PytestUnhandledThreadExceptionWarning"
    assert summary.count(warning) == 1


def test_the_summary_names_a_test_whose_group_would_not_close(on):
    assert "hung after 1 test (test_it.py::test_closing_hangs)" in on("fork").output


@pytest.mark.parametrize("route, said", [("fork", False), ("fresh", True)])
def test_a_failure_says_that_its_file_was_imported_again_and_why(on, route, said):
    note = "test_it.py was imported again for its ranks, whose start is fresh (--distgpu-start"
    assert (note in on(route)["test_full_disk"].text) is said
