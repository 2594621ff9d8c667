"""Every private pytest, pluggy and plugin name that the harness leans on.

None is touched on import, so that a pytest which has renamed one still runs plain tests.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pluggy
import pytest

Definition = pytest.FixtureDef[Any]
Node = pytest.Item | pytest.Collector
_abandoned: list[object] = []  # closing these would close descriptors that ranks still use


# Configuration and collection.


def ini_value(config: pytest.Config, name: str) -> object:
    """An ini option's value: a string, or a native TOML value that pytest would refuse."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of the TypeError to come
            return config.getini(name)
    except (TypeError, pytest.UsageError):
        return config._inicfg[name].value


def parse_config(args: list[str], plugins: Sequence[object]) -> pytest.Config:
    from _pytest.config import _prepareconfig

    return _prepareconfig(args, plugins)


def start_session(config: pytest.Config, initial_paths: Iterable[str]) -> pytest.Session:
    session = pytest.Session.from_config(config)
    config._do_configure()
    config.hook.pytest_sessionstart(session=session)
    paths = frozenset(map(Path, initial_paths))
    session._initialpaths = paths
    session._initialpaths_with_parents = paths.union(*(path.parents for path in paths))
    sys.modules["_pytest.assertion"].pytest_collection(session)
    return session


def initial_paths(session: pytest.Session) -> tuple[str, ...]:
    return tuple(map(str, session._initialpaths))


def conftests(config: pytest.Config) -> Iterable[types.ModuleType]:
    return config.pluginmanager._conftest_plugins


def top_collectors(session: pytest.Session, path: Path) -> Sequence[Node]:
    return session._collect_path(path, {})


def collect(collector: pytest.Collector) -> list[Node]:
    collector.ihook.pytest_collectstart(collector=collector)
    report = collector.ihook.pytest_make_collect_report(collector=collector)
    if (call := getattr(report, "call", None)) and call.excinfo:
        raise call.excinfo.value
    return list(report.result)


def parametrize_unless_marked(
    metafunc: pytest.Metafunc, mark: str, name: str, values: Sequence[int], ids: Sequence[str]
) -> None:
    """Multiplies those calls that do not carry `mark` themselves. The others get None."""
    metafunc.fixturenames.append(name)
    calls = []
    for group in [[call] for call in metafunc._calls] or [[]]:
        metafunc._calls = group
        if not any(other.name == mark for call in group for other in call.marks):
            metafunc.parametrize(name, values, ids=ids)
        else:  # pytest 8.4 wants every call to have every parameter
            metafunc.parametrize(name, [None])
            metafunc._calls = [dataclasses.replace(metafunc._calls[0], _idlist=group[0]._idlist)]
        calls += metafunc._calls
    metafunc._calls = calls


def callspec(item: pytest.Item) -> Any:
    return getattr(item, "callspec", None)


def call_just_before(config: pytest.Config, hook: str, plugin: object, other: str) -> None:
    """Has `plugin`'s implementation of a hook called right before that of the plugin `other`."""
    with contextlib.suppress(AttributeError, StopIteration):
        impls = getattr(config.hook, hook)._hookimpls  # they are called from last to first
        ours = next(impl for impl in impls if impl.plugin is plugin)
        theirs = next(impl for impl in impls if impl.plugin_name == other)
        impls.remove(ours)
        impls.insert(impls.index(theirs) + 1, ours)


def drop_hooks(config: pytest.Config, names: Iterable[str]) -> None:
    for name in names:
        getattr(config.hook, name)._hookimpls.clear()


@contextlib.contextmanager
def hooked(config: pytest.Config, plugin: object, hooks: Mapping[str, str]) -> Iterator[None]:
    """Adds a plugin's hooks. Registering it would replay old warnings and search for fixtures.

    `hooks` has each name with its one option of `pytest.hookimpl`, such as "wrapper", or with "".
    """
    added = []
    for name, option in hooks.items():
        flags = ("wrapper", "hookwrapper", "optionalhook", "tryfirst", "trylast")
        options: Any = {"specname": None, **{flag: flag == option for flag in flags}}
        impl = pluggy.HookImpl(plugin, "distgpu-rank", getattr(plugin, name), options)
        added.append((getattr(config.hook, name), impl))
    for caller, impl in added:
        caller._add_hookimpl(impl)
    try:
        yield
    finally:
        for caller, _ in added:
            caller._remove_plugin(plugin)


# Fixtures.


def register_lowest(config: pytest.Config, plugin: object, name: str) -> None:
    """Registers a plugin whose fixtures all others override. The session must not have begun."""
    config.pluginmanager.register(plugin, name)
    with contextlib.suppress(AttributeError):  # pytest_shape.py says so to the tests that need us
        history: Any = config.hook.pytest_plugin_registered._call_history
        history.sort(key=lambda call: call[0]["plugin"] is not plugin)


def definitions(node: Node, name: str) -> Sequence[Definition]:
    """Those of one name that `node` sees, the closest last."""
    info = getattr(node, "_fixtureinfo", None)
    known = info.name2fixturedefs.get(name) if info else None
    return known or node.session._fixturemanager.getfixturedefs(name, node) or ()


def asked_fixtures(item: pytest.Function) -> tuple[str, ...]:
    return item._fixtureinfo.argnames


def initial_fixtures(item: pytest.Function) -> tuple[str, ...]:
    return item._fixtureinfo.initialnames


def autouse_fixtures(item: pytest.Function) -> Iterable[str]:
    return item.session._fixturemanager._getautousenames(item)


def count_finalizers(definition: Definition) -> int:
    return len(definition._finalizers)


def patched_by(patcher: pytest.MonkeyPatch) -> tuple[list[str], list[object]]:
    """The names of the attributes that it has changed, and the mappings."""
    return [name for _, name, _ in patcher._setattr], [entry[0] for entry in patcher._setitem]


def renew_request(item: pytest.Function) -> None:
    item._initrequest()


def drop_request(item: pytest.Function) -> None:
    """Lets go of the test's fixture values, as `runtestprotocol` in _pytest/runner.py does."""
    vars(item).update(_request=False, funcargs=None)


def fixture_value(item: pytest.Function, name: str, depth: int) -> object:
    """The value of the definition that lies under `depth` overrides."""
    request: Any = item._request
    if not depth:
        return request.getfixturevalue(name)
    visible = definitions(item, name)
    request._arg2fixturedefs[name] = visible[:-depth]
    try:
        return request.getfixturevalue(name)
    finally:
        request._arg2fixturedefs[name] = visible
        request._fixture_defs.pop(name, None)


@contextlib.contextmanager
def fixtures_replaced(
    replacement: Callable[[Definition], Callable[[], object] | None],
) -> Iterator[None]:
    """A fixture for which `replacement` gives a function does not run, nor do those it needs."""
    plain = pytest.FixtureDef.execute

    def execute(self: Definition, request: Any) -> Any:
        __tracebackhide__ = True
        if (value := replacement(self)) is None:
            return plain(self, request)
        if self.cached_result is None:
            self.cached_result = (value(), self.cache_key(request), None)
            request.node.addfinalizer(lambda: self.finish(request))
        return self.cached_result[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pytest.FixtureDef, "execute", execute)
        yield


def tear_down_to(session: pytest.Session, item: pytest.Item | None) -> None:
    """Ends the scopes that `item` is not in."""
    session._setupstate.teardown_exact(item)


def base_temp(config: pytest.Config) -> str | None:
    factory = getattr(config, "_tmp_path_factory", None)
    return str(factory.getbasetemp()) if factory else None


def move_base_temp(config: pytest.Config, path: str) -> None:
    """Puts this process's `tmp_path` under `path`, which pytest makes on first use."""
    factory = config._tmp_path_factory  # type: ignore[attr-defined]
    factory._given_basetemp, factory._basetemp = Path(path), None


# Outcomes.


def is_skipped(item: pytest.Item) -> bool:
    from _pytest.skipping import evaluate_skip_marks

    with contextlib.suppress(pytest.fail.Exception):  # a bad condition: setup will report it
        return evaluate_skip_marks(item) is not None
    return True


@contextlib.contextmanager
def skip_marks_ignored() -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["_pytest.skipping"], "evaluate_skip_marks", lambda item: None)
        yield


def skip_at_item(reason: str) -> BaseException:
    return pytest.skip.Exception(reason, _use_item_location=True)


def xfail_covering(item: pytest.Item, error: Exception) -> str | None:
    """The reason of the test's xfail mark, if that expects `error`."""
    from _pytest.skipping import xfailed_key

    xfail = item.stash.get(xfailed_key, None)
    if xfail is None or item.config.getoption("runxfail", False):
        return None
    raises: Any = xfail.raises or BaseException
    expected = (
        isinstance(error, raises) if isinstance(raises, type | tuple) else raises.matches(error)
    )
    return xfail.reason if expected else None


def set_xfail(item: pytest.Item, reason: str | None, strict: bool = False) -> None:
    from _pytest.skipping import Xfail, xfailed_key

    item.stash[xfailed_key] = None if reason is None else Xfail(reason, True, strict, None)


def save_xfail(item: pytest.Item) -> Callable[[], None]:
    """Returns a function that undoes each later `set_xfail`."""
    from _pytest.skipping import xfailed_key

    xfail = item.stash.get(xfailed_key, None)
    return lambda: item.stash.__setitem__(xfailed_key, xfail)


def failure_repr(parts: Iterable[object], path: str, line: int, message: str) -> Any:
    """Texts and pytest's own tracebacks in a row, in a form that xdist can send."""
    from _pytest._code.code import (
        ExceptionChainRepr,
        ReprEntryNative,
        ReprFileLocation,
        ReprTraceback,
    )

    chain: list[Any] = []
    for part in parts:
        if isinstance(part, ExceptionChainRepr):
            chain += part.chain
        else:
            entry = ReprEntryNative([f"{part}\n" if part else ""])
            chain.append((ReprTraceback([entry], None, "native"), None, None))
    chain[-1] = (chain[-1][0], ReprFileLocation(path, line, message), chain[-1][2])
    return ExceptionChainRepr(chain)


def collect_stray_errors(config: pytest.Config) -> None:
    """Warns of the thread and unraisable exceptions that pytest has noted. Before 8.4 it has."""
    for plugin, name in (
        ("threadexception", "collect_thread_exception"),
        ("unraisableexception", "collect_unraisable"),
    ):
        if collect := getattr(config.pluginmanager.get_plugin(plugin), name, None):
            collect(config)


def readdress(report: pytest.TestReport, item: pytest.Item) -> None:
    """Gives a rank's report the test's id here, which may hold xdist's group or a random value."""
    report.nodeid = item.nodeid


def post_mortem(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
    from _pytest.debugging import _enter_pdb

    assert call.excinfo is not None
    writer = item.config.get_terminal_writer()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "_file", sys.stdout)
        _enter_pdb(item, call.excinfo, report)


# Other plugins.


def abandon_capture(config: pytest.Config) -> dict[int, int]:
    """Turns global capture off in a fork. Returns the descriptors that stood for 1 and 2."""
    from _pytest.capture import MultiCapture

    manager: Any = config.pluginmanager.getplugin("capturemanager")
    if manager is None or manager._global_capturing is None:
        return {}
    old = manager._global_capturing
    _abandoned.append(old)
    manager._method, manager._global_capturing = "no", MultiCapture(None, None, None)
    manager._global_capturing.start_capturing()
    aliases = {}
    for target, capture in ((1, old.out), (2, old.err)):
        if hasattr(capture, "targetfd_save"):
            aliases[capture.targetfd_save] = aliases[capture.tmpfile.fileno()] = target
    return aliases


def mute_terminal(config: pytest.Config) -> None:
    """Discards pytest's terminal output. The reporter stays, since assertions need its writer."""
    if config.pluginmanager.has_plugin("terminalreporter"):
        null = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
        config.add_cleanup(null.close)
        config.get_terminal_writer()._file = null


def abandon_xdist(config: pytest.Config) -> None:
    """Closes xdist's pipes in a fork, where they would hide the worker's death from xdist."""
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "WorkerInteractor":
            _abandoned.append(plugin)
            config.pluginmanager.unregister(plugin)
            io = plugin.channel.gateway._io
            null = os.open(os.devnull, os.O_RDWR)
            for name in ("infile", "outfile", "sock"):
                if hasattr(io, name):
                    os.dup2(null, getattr(io, name).fileno(), inheritable=False)
            os.close(null)


def timeout_plugin_seconds(item: pytest.Item) -> float | None:
    if not item.config.pluginmanager.has_plugin("timeout"):
        return None
    settings = sys.modules["pytest_timeout"]._get_item_settings(item)
    return settings.timeout if settings.timeout and settings.timeout > 0 else None


def log_handlers(config: pytest.Config) -> dict[str, tuple[Any, int | None]]:
    """The handlers of live logs and of the log file, if in use, with their levels."""
    plugin: Any = config.pluginmanager.get_plugin("logging-plugin")
    found = {}
    if plugin and plugin.log_cli_handler.__class__.__name__ == "_LiveLoggingStreamHandler":
        found["terminal"] = plugin.log_cli_handler, plugin.log_cli_level
    if plugin and plugin.log_file_handler.baseFilename != os.devnull:
        found["file"] = plugin.log_file_handler, plugin.log_file_level
    return found


@contextlib.contextmanager
def captured_logs_to(config: pytest.Config, take: Callable[[str], None]) -> Iterator[None]:
    """The lines of a report's "Captured log" section go to `take` instead."""
    with pytest.MonkeyPatch.context() as patch:
        if plugin := config.pluginmanager.get_plugin("logging-plugin"):
            handler = plugin.report_handler
            patch.setattr(handler, "emit", lambda record: take(handler.format(record)))
        yield


def log_formatter(config: pytest.Config, destination: str) -> Any:
    plugin: Any = config.pluginmanager.get_plugin("logging-plugin")
    return (plugin.log_file_handler if destination == "file" else plugin.log_cli_handler).formatter
