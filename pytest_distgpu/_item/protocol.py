"""pytest's setup, call and teardown in a rank, with what they report sent to the supervisor."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import warnings
from collections.abc import Generator, Iterator
from typing import Any, Literal

import pytest

from .._core.errors import BadInput
from .._core.messages import Error, FixtureShown, Note, Output, PhaseDone, Subtest, Warned
from .._core.policy import Policy
from .._rank import debugger, errors, group, stray_errors
from .._rank.context import Rank
from . import hypothesis_sync, pytest_private, rank_session

When = Literal["setup", "call", "teardown"]
_STRICT_XPASS = "[XPASS(strict)] "
_HOOKS = {
    "pytest_exception_interact": "",
    "pytest_runtest_logreport": "",
    "pytest_runtest_protocol": "tryfirst",
    "pytest_warning_recorded": "",
}
_SCOPES = ("session", "package", "module", "class", "function")


class RankProtocol:
    """Runs one test's phases and reports them. It is a pytest plugin for that long."""

    def __init__(
        self, item: pytest.Function, rank: Rank, logs: dict[str, int | None], policy: Policy
    ) -> None:
        self._policy = policy
        self._item, self._rank, self._logs = item, rank, logs
        self._config = item.config
        self._sections = 0  # already sent
        self._when: When = "setup"

    def run(self) -> None:
        rank_session.silence(self._config)
        with contextlib.ExitStack() as stack:
            hooks = dict(_HOOKS)
            if self._config.getoption("setupshow", False):
                hooks["pytest_fixture_setup"] = "wrapper"
            stack.enter_context(pytest_private.hooked(self._config, self, hooks))
            stack.enter_context(pytest_private.captured_logs_to(self._config, self._send_log))
            for destination, level in self._logs.items():
                formatter = pytest_private.log_formatter(self._config, destination)
                stack.enter_context(_relaying(self._rank, destination, formatter, level))
            if isinstance(seed := getattr(self._config.option, "randomly_seed", None), int):
                # pytest-randomly would give every rank the same generators.
                self._config.option.randomly_seed = seed + 3 * self._rank.start.rank
                stack.callback(setattr, self._config.option, "randomly_seed", seed)
            self._item.ihook.pytest_runtest_protocol(item=self._item, nextitem=None)

    def pytest_runtest_protocol(self) -> bool:
        if self._phase("setup"):
            if self._config.getoption("setuponly", False):
                self._rank.report(PhaseDone("call", "passed"))
            else:
                self._phase("call")
        self._phase("teardown", nextitem=None)
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._rank.send(
            Subtest(report.head_line or "", serialized(self._config, report), report.failed)
        )

    def pytest_exception_interact(
        self, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> None:
        """Called for subtests alone: `_phase` sees to the test itself."""
        if call.excinfo and not errors.is_stranded(call.excinfo.value):
            post_mortem(self._item, self._rank, call, report)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        kind = warning_message.category
        text = errors.printable(str(warning_message.message))
        place = warning_message.filename, warning_message.lineno
        self._rank.send(Warned(kind.__module__, kind.__name__, text, *place))

    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self._show("SETUP", fixturedef)
            fixturedef.addfinalizer(lambda: self._show("TEARDOWN", fixturedef))

    def _show(self, action: str, definition: Any) -> None:
        indent = "  " * _SCOPES.index(definition.scope)
        text = f"{indent}{action:<8} {definition.scope[0].upper()} {definition.argname}"
        self._rank.send(FixtureShown(text, action == "TEARDOWN"))

    def _send_log(self, line: str) -> None:
        """Sends a captured log line at once, so that it outlives a crash or a hang."""
        if self._rank.is_this_process():
            self._rank.send(Output("log", self._when, f"{line}\n".encode(errors="replace")))

    def _phase(self, when: When, **arguments: object) -> bool:
        item, self._when = self._item, when
        hook = getattr(item.ihook, f"pytest_runtest_{when}")

        def action() -> None:
            __tracebackhide__ = True
            if when == "call":
                hypothesis_sync.prepare(item, self._rank)
            hook(item=item, **arguments)
            if when == "setup" and self._policy.check_world_size_name:
                self._check_world_size()
            elif when == "call":
                group.await_gpu()
            elif when == "teardown":
                stray_errors.start(warnings.filters)
                pytest_private.collect_stray_errors(self._config)  # any that came just before

        # Nothing is raised again: in a rank even KeyboardInterrupt is this test's failure.
        call = pytest.CallInfo.from_call(action, when)
        report = item.ihook.pytest_runtest_makereport(item=item, call=call)
        done = self._outcome(when, call, report)
        at_fault = done.error and not done.error.stranded and done.xfail is None
        if at_fault and call.excinfo:
            post_mortem(self._item, self._rank, call, report)
        self._rank.report(done)
        return done.outcome == "passed"

    def _check_world_size(self) -> None:
        __tracebackhide__ = True
        size = self._rank.start.world_size
        if (value := self._item.funcargs.get("world_size", size)) != size:
            raise BadInput(
                f"the world_size fixture or parameter is {value!r}, but the test runs on {size} "
                f"ranks: mark it with @pytest.mark.world_size({value!r}), or change the value"
            )
        value = getattr(self._item.instance, "world_size", size)
        if isinstance(value, int) and value != size:  # a mark outranked it
            getattr(self._item.instance, "__dict__", {})["world_size"] = size
            if self._item.instance.world_size != size:
                raise BadInput(
                    f"self.world_size is {value}, but the test runs on {size} ranks: "
                    "drop the property or the world_size mark, or make them agree"
                )

    def _outcome(
        self, when: When, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> PhaseDone:
        """What happened, without xfail: that applies to the verdict of all ranks."""
        raised = call.excinfo.value if call.excinfo else None
        xfail: str | None = getattr(report, "wasxfail", None)
        done = PhaseDone(when, "passed", call.duration, xfail=xfail)
        if isinstance(report.longrepr, str) and report.longrepr.startswith(_STRICT_XPASS):
            reason = report.longrepr.removeprefix(_STRICT_XPASS)
            done = dataclasses.replace(done, xfail=reason, strict=True)
        elif isinstance(raised, pytest.fail.Exception) and str(raised) == "Unexpected success":
            done = dataclasses.replace(done, xfail="unittest.expectedFailure", strict=True)
        elif report.failed or (report.skipped and xfail is not None):
            has_traceback = hasattr(report.longrepr, "reprcrash")
            text = None if has_traceback else errors.printable(report.longreprtext)
            if raised is None:  # a plugin failed the report
                error = Error("builtins", "AssertionError", report.longreprtext[:200], text or "")
            else:
                error = errors.describe(raised, text, _message(report, raised))
            done = dataclasses.replace(done, outcome="failed", error=error)
        elif report.skipped:
            said = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
            reason = errors.printable(said.removeprefix("Skipped: "))
            done = dataclasses.replace(done, outcome="skipped", reason=reason)
        sections = [section for section in report.sections[self._sections :] if section[1]]
        self._sections = sum(title.startswith("Captured") for title, _ in report.sections)
        if report.longrepr or sections or (when == "teardown" and report.user_properties):
            report.sections = sections
            done = dataclasses.replace(done, report=serialized(self._config, report))
        return done


def post_mortem(
    item: pytest.Item, rank: Rank, call: pytest.CallInfo[None], report: pytest.TestReport
) -> None:
    """Opens the debugger under `--pdb`, unless another rank's failure has had it."""
    if not item.config.getoption("usepdb", False):
        return
    with debugger.terminal(post_mortem=True) as granted:
        if granted:
            print(f"\nrank {rank.start.rank} failed", end="")
            with contextlib.suppress(pytest.exit.Exception):  # the supervisor is told
                pytest_private.post_mortem(item, call, report)


def serialized(config: pytest.Config, report: pytest.TestReport) -> str:
    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    return errors.printable(json.dumps(data, default=str, ensure_ascii=False, skipkeys=True))


def _message(report: pytest.TestReport, raised: BaseException) -> str | None:
    if isinstance(raised, pytest.FixtureLookupError):
        return f"fixture {raised.argname!r} not found"
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash.message if crash else None


@contextlib.contextmanager
def _relaying(
    rank: Rank, destination: str, formatter: logging.Formatter, level: int | None
) -> Iterator[None]:
    """Sends log records on to pytest's live log or log file."""

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if rank.is_this_process():
                rank.send(Note(errors.printable(self.format(record)), destination == "file"))

    root, relay = logging.getLogger(), Relay(level or 0)
    relay.setFormatter(formatter)
    before = root.level
    root.setLevel(min(before, level or before))
    root.addHandler(relay)
    try:
        yield
    finally:
        root.removeHandler(relay)
        root.setLevel(before)
