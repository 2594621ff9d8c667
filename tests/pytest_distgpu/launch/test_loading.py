"""Imports are made once for each value of the rank that they read, and never paid for again."""

import ast
import re
from pathlib import Path

import pytest

SUITES = Path(__file__).parent / "suites"
READERS = SUITES / "rank_readers"
LIBRARIES = SUITES / "libraries"


def declared(folder):
    sources = (path.read_text("utf-8") for path in sorted(folder.glob("test_*.py")))
    return [name for source in sources for name in re.findall(r"^def (test_\w+)", source, re.M)]


def assert_passed(run, function):
    cases = [test for name, test in run.tests.items() if name.partition("[")[0] == function]
    assert cases, run.output
    for case in cases:
        assert case.status == "passed", case.text


@pytest.fixture(scope="module")
def marked(make_suite):
    return make_suite(READERS).run()


@pytest.mark.parametrize("name", declared(READERS))
def test_marked_tests(marked, name):
    assert_passed(marked, name)


def test_a_library_is_imported_by_pytest_and_once_for_each_local_rank(marked):
    assert (marked.path / "imports.log").read_text().split() == ["ranked"] * (1 + 3)


@pytest.mark.parametrize(
    "words",
    [
        "start: fresh (ranked reads LOCAL_RANK on import), a template for each rank\n",
        "ranks import the tests (beyond the 8 that get a template)",
        "distgpu: grouped opens a process group on import, so each rank of 2 tests imported it",
    ],
)
def test_the_summary(marked, words):
    assert words in marked.output


def test_a_package_that_opens_a_group_is_named_once(marked):
    assert "".join(re.findall("^distgpu: .*", marked.output, re.M)).count("grouped") == 1


def test_unmarked_tests(make_suite):
    source = """
        import os, ranked

        def test():
            assert ranked.LOCAL_RANK == int(os.environ["LOCAL_RANK"])
            assert ranked.IMPORTED_BY != os.getpid()
            assert os.environ["RANKED_CACHE"] == f"cache-{ranked.LOCAL_RANK}"
    """
    make_suite(READERS).write(source).run("--distgpu-unmarked=2", "test_it.py").assert_all_passed(1)


@pytest.fixture(scope="module")
def functions(make_suite):
    return make_suite(READERS).write(LIBRARIES).run("test_it.py", cold=True)


@pytest.mark.parametrize("name", declared(LIBRARIES))
def test_functions_and_scripts(functions, name):
    assert_passed(functions, name)


@pytest.mark.parametrize(
    "words",
    [
        "distgpu: heavy is slow to import, and each rank imported it for itself; name it in",
        "distgpu: CONFIGURED_MODE is read on import, so each of its values cost a new template",
    ],
)
def test_the_summary_names_what_made_jobs_slow(functions, words):
    assert functions.output.count(words) == 1, functions.output


def test_ranks_that_connect_early(make_suite):
    make_suite(SUITES / "connected").run().assert_all_passed(5)


@pytest.fixture(scope="module")
def hashes(make_suite):
    """By test, what each rank made of one string under jitter."""
    run = make_suite(SUITES / "hash_seeds").run("--distgpu-jitter=3", cold=True)
    run.assert_all_passed(3)
    found = {"run": ast.literal_eval(run["test_run"].sections["Captured stdout call"])}
    for turn in range(2):
        sections = run[f"test_marked[{turn}]"].sections
        found[turn] = [int(sections[f"Captured stdout rank {rank} call"]) for rank in range(2)]
    return found


def test_under_jitter_each_rank_has_its_own_hash_seed(hashes):
    assert hashes[0][0] != hashes[0][1]


def test_a_jitter_seed_gives_the_same_hash_seeds_in_new_interpreters(hashes):
    assert hashes[0] == hashes[1] == hashes["run"]
