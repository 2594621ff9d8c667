"""Plain tests pay little for the plugin, and run where it cannot work."""

import re
from pathlib import Path

import pytest

from pytest_distgpu._item import pytest_private, pytest_shape

SUITES = Path(__file__).parent / "suites"


def test_a_plain_run_loads_few_of_our_modules(make_suite):
    make_suite(SUITES / "plain.py").run(cold=True).assert_all_passed(1)


def test_also_where_pytest_reads_each_attribute_of_a_plugin(make_suite):
    conftest = """
        import inspect

        def pytest_plugin_registered(plugin):  # as pytest 8.1 does
            if type(plugin).__module__.startswith("pytest_distgpu"):
                inspect.getmembers(plugin)
    """
    suite = make_suite({"test_it.py": SUITES / "plain.py", "conftest.py": conftest})
    suite.run(cold=True).assert_all_passed(1)


@pytest.mark.parametrize(
    "plugin, words",
    [
        ("like_windows", "cannot start ranks on this system, which lacks fork() or fcntl"),
        ("renaming", "has no _pytest.debugging._enter_pdb(node, excinfo, rep), pytest.Session._c"),
    ],
)
def test_only_distributed_tests_say_that_we_cannot_work(make_suite, plugin, words):
    files = {"test_it.py": SUITES / "beside_plain_tests.py", "first.py": SUITES / f"{plugin}.py"}
    run = make_suite(files).run("-p", "first", cold=True)
    assert run.statuses == {
        "test_imports": "passed",
        "test_marked": "error in setup",
        "test_by_fixture": "error in setup",
        "test_skipped": "skipped",
        "test_gate": "passed",
    }, run.output
    assert words in run["test_marked"].text


def test_a_torch_that_cannot_be_imported_fails_only_the_tests_that_need_it(make_suite):
    files = {
        "test_it.py": SUITES / "beside_plain_tests.py",
        "torch.py": "raise OSError('libcudnn')",
    }
    run = make_suite(files).run(cold=True)
    assert (run["test_imports"].status, run["test_gate"].status) == ("passed", "passed"), run.output
    assert run["test_marked[ws2]"].status == "error in setup"
    assert "OSError: libcudnn" in run["test_marked[ws2]"].text


def test_every_private_attribute_that_we_use_is_checked():
    uses, tables = (Path(module.__file__).read_text() for module in (pytest_private, pytest_shape))
    used = set(re.findall(r"(?<!\.)\.(_[a-z]\w+)", uses))
    # These belong to a test's options, to execnet and to pytest-timeout.
    assert {name for name in used if name not in tables} <= {"_inicfg", "_io", "_get_item_settings"}
