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

# A shell starts background jobs with SIGINT and SIGQUIT ignored, and every child inherits that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)

# Without cached bytecode, each inner run and each rank compiles what it imports of this project.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

TIMEOUT = 400  # seconds for an inner run

RECORDER = """
import atexit, gc, os
from builtins import open, print  # bound now: inner tests mock these
from json import dumps

atexit.register(gc.freeze)  # with torch loaded, the last collection takes half a second

def pytest_configure(config):
    global path
    path = None if hasattr(config, "workerinput") else os.environ["SUITE_REPORTS"]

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
        self._default_env = dict(self.env)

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

    def start(self, *args, command=(sys.executable, "-m", "pytest"), env=(), **options):
        """Starts a new interpreter, and returns its `Popen` for `finish`."""
        self._reports.write_text("")
        return subprocess.Popen(
            [*command, *map(str, args)],
            cwd=self.path,
            env={**self._env_for(args), **dict(env)},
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
        return self._result(process.returncode, output)

    def run(self, *args, cold=False, **options):
        """Runs pytest to its end, in a fork of a process that has torch imported.

        It is a new interpreter with `cold`, for a test about importing or one that needs no torch,
        and with any of `start`'s options or a changed `env`, which torch may read on import.
        """
        if cold or options or self.env != self._default_env:
            return self.finish(self.start(*args, **options))
        self._reports.write_text("")
        server, env = self._fork_server(), self._env_for(args)
        return self._result(*server.run(list(map(str, args)), self.path, env, TIMEOUT))

    def _env_for(self, args):
        """The variable that hides the machine's real GPUs would hide simulated ones too."""
        if any(str(arg).startswith("--distgpu-simulate-gpus") for arg in args):
            return dict(self.env.items() - {("CUDA_VISIBLE_DEVICES", "")})
        return self.env

    def _result(self, code, output):
        reports = list(map(json.loads, self._reports.read_text().splitlines()))
        return Run(code, output, reports, self.path)


@pytest.fixture(scope="session")
def make_suite(request, tmp_path_factory):
    """Gives a function that makes a `Suite` of some files. Let one run hold many inner tests."""
    env = inner_environment()

    @functools.cache
    def fork_server():
        server = ForkServer(env)
        request.addfinalizer(server.close)
        return server

    return lambda files: Suite(tmp_path_factory.mktemp("suite"), fork_server).write(files)
