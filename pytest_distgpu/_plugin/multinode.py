"""`--distgpu-multinode`: node 0 runs pytest's loop, and the others set up the tests it assigns."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

from .. import _pytest_private
from .._errors import BadInput
from .._launch import inventory
from .._launch.devices import Inventory
from .._launch.nodes import network, shares, torchrun
from .._launch.nodes.follower import Follower
from .._launch.nodes.leader import Leader, NodeDeclined, NodeLost
from .._launch.nodes.messages import Advance, Assign, Declined, Goodbye, Hello, Machine, TornDown
from .._launch.nodes.torchrun import Place
from .._launch.plan import Host, Plan, Result
from . import host
from .coordinator import Coordinator
from .reports import When

_PLACE = pytest.StashKey[Place]()
_BY_CACHE = ("lf", "stepwise", "stepwise_skip", "stepwise_reset")  # each node has its own cache
_REPORT_FILES = ("xmlpath", "htmlpath", "report_log", "pastebin")
_LEADERS_ONLY = ("_cov", "lfplugin", "nfplugin", "stepwiseplugin")  # plugins that write files


def before_conftests(config: pytest.Config) -> None:
    """Reads torchrun's variables and hides them: to the project's code, pytest is no rank."""
    if _PLACE in config.stash:
        return
    with contextlib.suppress(BadInput):  # register() says so, after `--help` has had its turn
        place = config.stash[_PLACE] = torchrun.read(os.environ)
        config.add_cleanup(functools.partial(os.environ.update, torchrun.withdraw(os.environ)))
        if place.node:
            config.pluginmanager.register(_Quiet(config, place), "distgpu-quiet")


def register(coordinator: Coordinator) -> None:
    config = coordinator.config
    if any(config.getoption(name, False) for name in ("help", "version", "markers")):
        return
    if config.getoption("dist", "no") != "no" and config.getoption("tx", None):
        raise pytest.UsageError("--distgpu-multinode runs one test at a time: use -n 0")
    if coordinator.settings.reuse:
        raise pytest.UsageError("--distgpu-multinode cannot reuse ranks: drop --distgpu-reuse")
    before_conftests(config)
    try:
        place = config.stash.get(_PLACE, None) or torchrun.read(os.environ)
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    node = (_Following if place.node else _Leading)(coordinator, place)
    config.pluginmanager.register(node, "distgpu-node")


class _Node:
    """What the leader and a follower do alike."""

    def __init__(self, coordinator: Coordinator, place: Place) -> None:
        self._coordinator, self._config, self._place = coordinator, coordinator.config, place
        self._session: pytest.Session | None = None
        self._errors: dict[str, str] = {}
        self._reason = ""  # for ending early
        self._tests: _Assigning | _Serving | None = None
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

    def _begin(self, tests: _Assigning | _Serving) -> None:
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


class _Leading(_Node):
    @functools.cached_property
    def _leader(self) -> Leader:
        """Made after the template is forked, which its threads would rule out."""
        return Leader(self._place, functools.partial(host.write_line, self._config))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        selects = any(self._config.getoption(name, False) for name in _BY_CACHE)
        try:
            objections = self._leader.gather(self._hello(session), selects)
        except NodeLost as lost:
            objections = [str(lost)]
        if objections:
            self._reason = "\n".join(["the nodes cannot run together.", *objections])
            raise pytest.UsageError(self._reason)
        self._begin(_Assigning(self._coordinator, self._leader))

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        # Only now that the report is out: a follower's exit can make a scheduler end the job.
        sys.stdout.flush()
        self._reason = self._reason or self._leader.loss() or ""
        self._leader.close(self._goodbye())


class _Following(_Node):
    @functools.cached_property
    def _follower(self) -> Follower:
        return Follower(self._place)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        hello = self._hello(session)
        serving = _Serving(self._coordinator, self._follower, session)
        self._begin(serving)
        with self._follower.interruptible():
            for order in self._follower.orders(hello):
                serving.obey(order)
        return True

    def pytest_internalerror(self, excrepr: object) -> None:
        self._reason = f"its pytest failed:\n{excrepr}"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        try:
            return (yield)
        finally:
            if farewell := self._follower.farewell():
                session.exitstatus, self._reason = farewell.status, farewell.reason

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        self._follower.close(self._goodbye())
        if not isinstance(self._tests, _Serving):
            print(f"distgpu: node {self._place.node} ended before the tests", file=sys.stderr)
            return
        count = self._tests.served
        tests = f"{count} test{'s' * (count != 1)}"
        said = self._reason or f"the report is on {self._follower.leader}"
        print(f"distgpu: node {self._place.node} took part in {tests}; {said}", file=sys.stderr)


class _Assigning:
    """The leader's part in each test."""

    def __init__(self, coordinator: Coordinator, leader: Leader) -> None:
        self._coordinator, self._leader = coordinator, leader
        self._assign: Assign | None = None  # None while the test stays on node 0

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # outside the coordinator's
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        self._assign = None  # reading the size may ask for the inventory
        if size := _spanning_size(self._coordinator, item):
            self._assign = Assign(item.nodeid, _id(nextitem), size)
        done = yield
        if loss := self._leader.loss():
            item.session.shouldfail = loss
        return done

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None]:
        # Followers first: node 0's fixtures were set up before theirs.
        leaves_scope = nextitem is None or nextitem.parent is not item.parent
        errors = self._leader.tear_down(_id(nextitem), leaves_scope)
        try:
            yield
        finally:
            if errors:
                pytest.fail("\n\n".join(errors), pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        # No xfail mark expects a machine to go away.
        loss = self._leader.loss() if report.skipped and hasattr(report, "wasxfail") else None
        if loss and loss in report.longreprtext:
            report.outcome = "failed"
            del report.wasxfail
        return report

    def inventory(self) -> Inventory:
        if self._assign is None:
            return inventory.take()
        return shares.pool(self._leader.machines, self._assign.world_size)

    def run(self, plan: Plan, item_host: Host, result: Result) -> None:
        launcher = self._coordinator.launcher
        if self._assign is None:
            launcher.run(plan, item_host, result)
            return
        try:
            self._leader.run(self._assign, plan, launcher, item_host, result)
        except NodeLost as lost:
            raise BadInput(str(lost)) from None
        except NodeDeclined as declined:
            if declined.kind == "skipped":
                raise _pytest_private.skip_at_item(str(declined)) from None
            if declined.kind == "refused":
                raise BadInput(str(declined)) from None
            raise pytest.fail.Exception(str(declined), pytrace=False) from None


class _Serving:
    """A follower's part in each test."""

    def __init__(
        self, coordinator: Coordinator, follower: Follower, session: pytest.Session
    ) -> None:
        self.served = 0
        self._coordinator, self._follower, self._session = coordinator, follower, session
        self._items = {_id(item): item for item in session.items}
        self._item: pytest.Item  # the last one assigned
        self._world_size = 0

    def obey(self, order: Assign | Advance) -> None:
        nextitem = self._items.get(order.next_test)
        if isinstance(order, Assign):
            self._world_size, self._item = order.world_size, self._items[order.test]
            self._session.config.hook.pytest_runtest_protocol(item=self._item, nextitem=nextitem)
            return
        call = _call(lambda: _pytest_private.tear_down_to(self._session, nextitem))
        error = (
            _failure(pytest.TestReport.from_item_and_call(self._item, call)) if call.excinfo else ""
        )
        self._follower.link.send(TornDown(error))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """Setup launches the ranks, as on one machine. The leader has the outcome."""
        hook, link, served = item.ihook, self._follower.link, self.served
        if isinstance(item, pytest.Function):
            _pytest_private.renew_request(item)  # the leader may run a test again
        setup = _call(lambda: hook.pytest_runtest_setup(item=item), "setup")
        report = hook.pytest_runtest_makereport(item=item, call=setup)
        if setup.excinfo and setup.excinfo.errisinstance(pytest.skip.Exception):
            link.send(Declined("skipped", str(setup.excinfo.value)))
        elif setup.excinfo:
            link.send(Declined("failed", _failure(report)))
        elif self.served == served:
            link.send(Declined("refused", self._refusal(item)))
        teardown = _call(lambda: hook.pytest_runtest_teardown(item=item, nextitem=nextitem))
        report = hook.pytest_runtest_makereport(item=item, call=teardown)
        link.send(TornDown(_failure(report) if teardown.excinfo else ""))
        return True

    def inventory(self) -> Inventory:
        return shares.pool(self._follower.machines, self._world_size)

    def run(self, plan: Plan, item_host: Host, result: Result) -> None:
        if plan.world_size != self._world_size:
            raise BadInput(f"its world size is {plan.world_size}, and node 0's {self._world_size}")
        self.served += 1
        self._follower.run(plan, self._coordinator.launcher, item_host)

    def _refusal(self, item: pytest.Item) -> str:
        if not _spanning_size(self._coordinator, item):
            return "the test is not distributed there, or its marks are not valid"
        error = _call(item.runtest, "call").excinfo  # the stand-in keeps a refusal for this phase
        return str(error.value) if error else "the test started no ranks"


class _Quiet:
    """Keeps a follower from printing, and off the files that node 0 may share with it."""

    def __init__(self, config: pytest.Config, place: Place) -> None:
        self._node = place.node
        self._scratch = tempfile.TemporaryDirectory(prefix="distgpu-")
        config.add_cleanup(self._scratch.cleanup)
        # pytest-cov is about to erase the data files that it finds.
        patch = pytest.MonkeyPatch()
        patch.setenv("COVERAGE_FILE", f"{self._scratch.name}/coverage")
        config.add_cleanup(patch.undo)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        options = vars(config.option)
        off = (*_REPORT_FILES, *_BY_CACHE, "cacheclear")
        options.update({name: None for name in off if name in options}, maxfail=0)
        if options.get("basetemp"):  # pytest empties it
            options["basetemp"] = f"{os.path.abspath(options['basetemp'])}-node{self._node}"
        if "log_file" in options and (options["log_file"] or config.getini("log_file")):
            # Not off: its ranks would stop sending their records for node 0's file.
            options["log_file"] = f"{self._scratch.name}/log"

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        _pytest_private.mute_terminal(session.config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        plugins = session.config.pluginmanager
        for name in filter(plugins.has_plugin, _LEADERS_ONLY):
            plugins.unregister(name=name)


def _id(item: pytest.Item | None) -> str | None:
    return item.nodeid if item else None


def _spanning_size(coordinator: Coordinator, item: pytest.Item) -> int | None:
    """None for a test that stays on node 0. torch's own harness meets in a local file."""
    with contextlib.suppress(BadInput):  # the coordinator fails the test for it
        request = coordinator.request(item)
        return request.needs.world_size if request and request.ranked else None
    return None


def _call(work: Callable[[], object], when: When = "teardown") -> pytest.CallInfo[Any]:
    return pytest.CallInfo.from_call(work, when, reraise=(pytest.exit.Exception, KeyboardInterrupt))


def _failure(report: pytest.TestReport) -> str:
    output = (f"{title}:\n{text}" for title, text in report.sections if report.when in title)
    return "\n".join([f"error in {report.when}", report.longreprtext, *output])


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
