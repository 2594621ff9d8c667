"""What the leader's pytest and a follower's do alike."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import signal
import socket
import threading
from collections.abc import Generator, Iterator

import pytest

from ..._core.errors import BadInput
from ..._launch.devices import inventory
from ..._plugin.hookspecs import Plugin, Services
from .cluster import network
from .cluster.messages import Goodbye, Machine, NodeHello
from .cluster.torchrun import Place

BY_CACHE = ("lf", "stepwise", "stepwise_skip", "stepwise_reset")  # each node has its own cache


class NodePlugin(Plugin):
    """The base of a node's plugin: says hello and goodbye, and ends cleanly on SIGTERM."""

    def __init__(self, services: Services, place: Place) -> None:
        self._services, self._config, self._place = services, services.config, place
        self._session: pytest.Session | None = None
        self._errors: dict[str, str] = {}
        self._reason = ""  # for ending early
        self._tests: object = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors[report.nodeid] = report.longreprtext

    @pytest.hookimpl(wrapper=True, specname="pytest_runtestloop")
    def pytest_runtestloop_terminable(self) -> Generator[None, object, object]:
        with _interrupted_by_sigterm():
            return (yield)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._reason = self._reason or f"pytest was interrupted ({excinfo.exconly()})"

    def _begin(self, tests: object) -> None:
        """Adds this node's hooks for each test. Ranks must not have them, so after the fork."""
        self._tests = tests
        self._services.register(tests, "distgpu-node-tests")

    def _goodbye(self) -> Goodbye:
        status = self._session.exitstatus if self._session else pytest.ExitCode.USAGE_ERROR
        return Goodbye(int(status), self._reason)

    def _hello(self, session: pytest.Session) -> NodeHello:
        found = inventory.take()
        machine = Machine(
            socket.gethostname(),
            network.own_address([self._place.host]),
            tuple(gpu.key for gpu in found.gpus),
            tuple(found.backends),
            found.asan,
        )
        options = dict(vars(self._services.settings))
        options |= options.pop("modes")
        settings = {f"distgpu_{name}": repr(value) for name, value in options.items()}
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            settings["pytest-distgpu's version"] = importlib.metadata.version("pytest-distgpu")
        tests = tuple(item.nodeid for item in session.items)
        return NodeHello(machine, tuple(settings.items()), tests, tuple(self._errors.items()))


def id_of(item: pytest.Item | None) -> str | None:
    return item.nodeid if item else None


def spanning_size(services: Services, item: pytest.Item) -> int | None:
    """The world size of a test that may span nodes, or None for one that stays on node 0."""
    with contextlib.suppress(BadInput):  # the coordinator fails the test for it
        wanted = services.requirements(item)
        if wanted and wanted.policy.may_span_nodes:
            return wanted.needs.world_size
    return None


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """Treats SIGTERM, by which schedulers stop a node, as Ctrl-C: it still reports."""
    pid = os.getpid()

    def interrupt(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() != pid:  # a fork that a test made
            signal.raise_signal(number)
        raise KeyboardInterrupt("SIGTERM")

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
