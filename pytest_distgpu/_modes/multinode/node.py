"""What the leader's pytest and a follower's do alike."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import signal
import socket
import threading
from collections.abc import Generator, Iterator
from typing import Protocol

import pytest

from ..._core.errors import BadInput
from ..._launch.devices import inventory
from ..._launch.devices.choice import Inventory
from ..._launch.plan import Host, Plan, Result
from ..._plugin.coordinator import Coordinator
from .cluster import network
from .cluster.messages import Goodbye, Hello, Machine
from .cluster.torchrun import Place

BY_CACHE = ("lf", "stepwise", "stepwise_skip", "stepwise_reset")  # each node has its own cache


class Part(Protocol):
    """A node's part in each test. It is a plugin too."""

    def inventory(self) -> Inventory: ...

    def run(self, plan: Plan, item_host: Host, result: Result) -> None: ...


class Node:
    def __init__(self, coordinator: Coordinator, place: Place) -> None:
        self._coordinator, self._config, self._place = coordinator, coordinator.config, place
        self._session: pytest.Session | None = None
        self._errors: dict[str, str] = {}
        self._reason = ""  # for ending early
        self._tests: Part | None = None
        coordinator.inventory, coordinator.run_plan = self._inventory, self._run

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

    def _begin(self, tests: Part) -> None:
        """Not before the template is forked: ranks must not have these hooks."""
        self._tests = tests
        self._config.pluginmanager.register(tests, "distgpu-node-tests")

    def _inventory(self) -> Inventory:
        return self._tests.inventory() if self._tests else inventory.take()

    def _run(self, plan: Plan, item_host: Host, result: Result) -> None:
        assert self._tests is not None
        self._tests.run(plan, item_host, result)

    def _goodbye(self) -> Goodbye:
        status = self._session.exitstatus if self._session else pytest.ExitCode.USAGE_ERROR
        return Goodbye(int(status), self._reason)

    def _hello(self, session: pytest.Session) -> Hello:
        found = inventory.take()
        machine = Machine(
            socket.gethostname(),
            network.own_address([self._place.host]),
            tuple(gpu.key for gpu in found.gpus),
            tuple(found.backends),
            found.asan,
        )
        settings = {f"distgpu_{k}": repr(v) for k, v in vars(self._coordinator.settings).items()}
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            settings["pytest-distgpu's version"] = importlib.metadata.version("pytest-distgpu")
        tests = tuple(item.nodeid for item in session.items)
        return Hello(machine, tuple(settings.items()), tests, tuple(self._errors.items()))


def id_of(item: pytest.Item | None) -> str | None:
    return item.nodeid if item else None


def spanning_size(coordinator: Coordinator, item: pytest.Item) -> int | None:
    """None for a test that stays on node 0. torch's own harness meets in a local file."""
    with contextlib.suppress(BadInput):  # the coordinator fails the test for it
        request = coordinator.request(item)
        return request.needs.world_size if request and request.ranked else None
    return None


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """torchrun and schedulers stop a node this way: it should still report, and say goodbye."""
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
