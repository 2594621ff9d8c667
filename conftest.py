"""Runs small suites through a real pytest process, to test the plugin from outside.

An inner suite of more than a few lines is a file or a folder in `suites/`, beside its test.
A line that a report should name carries the comment `# line: NAME`; see `Run.line`.
"""

import functools
import gc
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

collect_ignore_glob = ["tests/*/suites"]

# By its path: with --import-mode=importlib, no directory of the checkout is on sys.path.
ForkServer = runpy.run_path(str(Path(__file__).parent / "tests" / "fork_server.py"))["ForkServer"]

# A shell's background job ignores SIGINT and SIGQUIT, and nohup SIGHUP. Children would inherit
# that, but they do not inherit a handler.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

# Without cached bytecode, each inner run and each rank compiles what it imports of this project.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

TIMEOUT = 400  # seconds for an inner run
# Libraries come before pytest, or the plugin would take them for earlier plugins, and watch them.
LIBRARIES = ("torch", "cloudpickle", "filelock")
HARNESS = ("pytest", "pytest_distgpu._plugin.runner")

RECORDER = """
import atexit, gc, os, sys, pytest
from builtins import open, print  # bound now: inner tests mock these
from json import dumps

atexit.register(gc.freeze)  # with torch loaded, the last collection takes half a second

def pytest_configure(config):
    global path
    path = None if hasattr(config, "workerinput") else os.environ["SUITE_REPORTS"]
    if "SUITE_PYTHON" in os.environ:
        from pytest_distgpu._launch.template import server
        def command(function, *arguments, real=server.command):
            words = real(function, *arguments)
            if function is server.start:  # the fork server has the interpreter's flags already
                return [os.environ["SUITE_PYTHON"], *words[words.index("-c") :]]
            return words
        server.command = command

@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    sys.executable = os.environ.get("SUITE_PYTHON", sys.executable)  # execnet starts workers so

def pytest_runtest_logreport(report):
    if path:
        crash = getattr(report.longrepr, "reprcrash", None)
        with open(path, "a") as file:
            print(dumps({
                "nodeid": report.nodeid, "when": report.when, "outcome": report.outcome,
                "xfail": hasattr(report, "wasxfail"), "subtest": hasattr(report, "context"),
                "text": report.longreprtext, "message": crash.message if crash else "",
                "sections": report.sections, "duration": report.duration,
            }), file=file)
"""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the millions of objects that the tests' imports make."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@dataclass
class Outcome:
    """One inner test, from the reports of its phases."""

    reports: list

    @property
    def status(self):
        """passed, failed, skipped, xfailed, xpassed, or error in setup or in teardown."""
        for report in self.reports:
            if report["xfail"]:
                return "xpassed" if report["outcome"] == "passed" else "xfailed"
            if report["outcome"] == "failed" and report["when"] != "call":
                return f"error in {report['when']}"
            if report["outcome"] in ("failed", "skipped"):
                return report["outcome"]
        return "passed"

    @property
    def text(self):
        return "\n".join(report["text"] for report in self.reports if report["text"])

    @property
    def message(self):
        return next((report["message"] for report in self.reports if report["message"]), "")

    @property
    def sections(self):
        return {title: text for report in self.reports for title, text in report["sections"]}

    @property
    def duration(self):
        return sum(report["duration"] for report in self.reports)


@dataclass
class Run:
    """A finished inner run. `path` is the project that it ran in."""

    code: int
    output: str
    reports: list
    path: Path

    @property
    def tests(self):
        """By the part of the id after the file's name."""
        found = {}
        for report in self.reports:
            if not report["subtest"]:
                name = report["nodeid"].partition("::")[2]
                found.setdefault(name, Outcome([])).reports.append(report)
        return found

    @property
    def statuses(self):
        return {name: test.status for name, test in self.tests.items()}

    def __getitem__(self, name):
        assert name in self.tests, self.output
        return self.tests[name]

    def line(self, name, file="test_it.py"):
        """The number of the one line of a file of the project that ends in `# line: NAME`."""
        lines = (self.path / file).read_text("utf-8").splitlines()
        (number,) = (n for n, text in enumerate(lines, 1) if text.endswith(f"# line: {name}"))
        return number

    def assert_all_passed(self, count):
        assert (self.code, list(self.statuses.values())) == (0, ["passed"] * count), self.output


def inner_environment():
    outer = ("PYTEST_", "COV_", "COVERAGE_", "DISTGPU_", "PYTHONPATH")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(outer)},
        "COLUMNS": "200",
        "CUDA_VISIBLE_DEVICES": "",  # so that inner runs are the same on every machine
        "DISTGPU_SIMULATION": "",  # and whether or not the outer run simulates GPUs
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_distgpu._plugin.entry,suite_recorder",
    }


class Suite:
    """A project in a temporary directory. Of other plugins, only those given with -p load."""

    def __init__(self, root, fork_server):
        self.path = root / "project"
        self.path.mkdir()
        self._fork_server = fork_server
        self._reports = root / "reports.jsonl"
        (root / "suite_recorder.py").write_text(RECORDER)
        self.env = {
            **inner_environment(),
            "DISTGPU_LEASE_DIR": str(root / "leases"),
            "PYTHONPATH": str(root),
            "SUITE_REPORTS": str(self._reports),
        }

    def write(self, files):
        """Adds a folder's files, a dict of texts or files by path, or one as test_it.py."""
        if isinstance(files, Path) and files.is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(files, self.path, ignore=ignore, dirs_exist_ok=True)
            return self
        for name, text in (files if isinstance(files, dict) else {"test_it.py": files}).items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            source = text.read_text("utf-8") if isinstance(text, Path) else textwrap.dedent(text)
            (self.path / name).write_text(source, "utf-8")
        return self

    def python(self, dynamo=False):
        """A program that stands in for Python, in which torch is already imported.

        Ask for `dynamo` if the run would import `torch._dynamo`, as an optimizer does.
        """
        libraries = (*LIBRARIES, "torch._dynamo") if dynamo else LIBRARIES
        return self._fork_server(*libraries, *HARNESS).python

    def start(self, *args, command=(), cold=False, dynamo=False, env=(), **options):
        """Starts pytest or another `command`, and returns its `Popen` for `finish`.

        pytest, its xdist workers and its fresh templates run in `self.python(dynamo)`. With
        `cold` they are new interpreters, as a test about importing or about hash seeds needs.
        """
        self._reports.write_text("")
        given = dict(self.env)
        if any(str(arg).startswith("--distgpu-simulate-gpus") for arg in args):
            given.pop("CUDA_VISIBLE_DEVICES", None)  # it would hide simulated GPUs too
        if not cold and not command:
            given["SUITE_PYTHON"] = self.python(dynamo)
        command = command or [given.get("SUITE_PYTHON", sys.executable), "-m", "pytest"]
        return subprocess.Popen(
            [*command, *map(str, args)],
            cwd=self.path,
            env={**given, **dict(env)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **options,
        )

    def finish(self, process, timeout=TIMEOUT):
        try:
            output = process.communicate(timeout=timeout)[0].decode(errors="replace")
        finally:
            process.kill()
        reports = list(map(json.loads, self._reports.read_text().splitlines()))
        return Run(process.returncode, output, reports, self.path)

    def run(self, *args, **options):
        """Runs pytest to its end. The options are those of `start`."""
        return self.finish(self.start(*args, **options))


@pytest.fixture(scope="session")
def make_suite(request, tmp_path_factory):
    """Gives a function that makes a `Suite` of some files. Let one run hold many inner tests."""
    env = inner_environment()

    @functools.cache
    def fork_server(*modules):
        server = ForkServer(modules, env)
        request.addfinalizer(server.close)
        return server

    return lambda files: Suite(tmp_path_factory.mktemp("suite"), fork_server).write(files)
