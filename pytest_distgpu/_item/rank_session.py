"""pytest's session inside a template or a rank: inherited by a fork, or booted afresh."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import types
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from .._core import pickling
from .._rank import streams
from . import SECOND_SESSION, pytest_private
from .pytest_private import Node

# These plugins act on the merged test, in the pytest process.
_PARENTS_ONLY = ("timeout", "rerunfailures", "faulthandler", "_cov", "setuponly")
_REPORTING_HOOKS = (
    "pytest_collectreport",
    "pytest_deselected",
    "pytest_exception_interact",
    "pytest_runtest_logreport",
    "pytest_warning_recorded",
)
# A second session must not write, or clear, what belongs to the first.
_OUTPUT_OFF = {
    "basetemp": None,
    "cacheclear": False,
    "dist": "no",
    "distload": False,
    "failedfirst": False,
    "htmlpath": None,
    "lf": False,
    "log_file": os.devnull,
    "no_cov": True,
    "numprocesses": None,
    "pastebin": None,
    "report_log": None,
    "stepwise": False,
    "stepwise_reset": False,
    "stepwise_skip": False,
    "xmlpath": None,
}

Name = tuple[str, str, str]  # of a node: its type, path and name

current: pytest.Session | None = None
_children: dict[Node, list[Node]] = {}
_files: set[Node] = set()  # those that hooks have seen


def name_of(node: Node) -> Name:
    return type(node).__name__, str(node.path), node.name


def adopt(session: pytest.Session, coordinator: object) -> None:
    """Makes the session of a new fork of pytest one that runs tests and reports nothing."""
    global current
    current = session
    config = session.config
    config.pluginmanager.unregister(coordinator)
    pytest_private.abandon_xdist(config)
    streams.aliases.update(pytest_private.abandon_capture(config))
    for handler, _ in pytest_private.log_handlers(config).values():
        logging.getLogger().removeHandler(handler)
    _drop_plugins(config)
    silence(config)


def silence(config: pytest.Config) -> None:
    """Keeps all plugins from hearing of reports: the pytest process has the merged ones."""
    pytest_private.drop_hooks(config, _REPORTING_HOOKS)


def _drop_plugins(config: pytest.Config) -> None:
    for name in _PARENTS_ONLY:
        if config.pluginmanager.has_plugin(name):
            config.pluginmanager.unregister(name=name)


@dataclass(frozen=True)
class Boot:
    """Configures pytest as the pytest process did, as an xdist worker does."""

    key = "pytest"
    directory: str
    args: tuple[str, ...]
    plugins: tuple[str, ...]
    options: dict[str, bytes]
    markers: tuple[str, ...]
    initial_paths: tuple[str, ...]
    workerinput: dict[str, object] | None
    items: Sequence[pytest.Item] = field(repr=False, compare=False)

    @classmethod
    def of(cls, session: pytest.Session, items: Sequence[pytest.Item]) -> Boot:
        """The step that configures pytest like `session`. `items` are its tests, picklable."""
        config = session.config
        invocation = config.invocation_params
        args = list(map(str, invocation.args))
        at = args.index("--") if "--" in args else len(args)
        for plugin, option in (("capture", "--capture=no"), ("_cov", "--no-cov")):
            if config.pluginmanager.has_plugin(plugin):
                args.insert(at, option)
        options = {}
        for name, value in vars(config.option).items():
            with contextlib.suppress(Exception):  # the command line will give it again
                options[name] = pickle.dumps(value)
        return cls(
            str(invocation.dir),
            tuple(args),
            tuple(plugin for plugin in invocation.plugins or () if isinstance(plugin, str)),
            options,
            tuple(config.getini("markers")),
            pytest_private.initial_paths(session),
            getattr(config, "workerinput", None),
            items,
        )

    def run(self) -> None:
        global current
        from . import item_job  # noqa: F401  (else each rank of this template would import it)

        os.chdir(self.directory)
        with _quietly():
            plugins = [*self.plugins, types.ModuleType(SECOND_SESSION)]
            config = pytest_private.parse_config(list(self.args), plugins)
            options = vars(config.option)
            for name, value in self.options.items():
                with contextlib.suppress(Exception):
                    options[name] = pickle.loads(value)
            options.update({name: off for name, off in _OUTPUT_OFF.items() if name in options})
            config.getini("markers")[:] = self.markers
            if self.workerinput is not None:
                vars(config).update(workerinput=self.workerinput, workeroutput={})
            _drop_plugins(config)
            current = pytest_private.start_session(config, self.initial_paths)
            vars(current).update(items=self.items, testscollected=len(self.items))


@dataclass(frozen=True)
class Collect:
    """Loads the conftest files down to a directory, or imports a test file."""

    chain: tuple[Name, ...]

    @property
    def key(self) -> str:
        return self.chain[-1][1]

    def run(self) -> None:
        assert current is not None
        silence(current.config)
        collect_file(self.chain)


def collect_file(chain: tuple[Name, ...]) -> None:
    """Collects down to a node, and shows the tests of its file, if it has one, to hooks."""
    assert current is not None
    with _quietly():
        node = find(chain)
        _collect(node)
        file = next((one for one in node.listchain() if isinstance(one, pytest.File)), None)
        if file is None or file in _files:
            return
        _files.add(file)
        if isinstance(file, pytest.Module):
            pickling.modules_by_path[file.obj.__file__] = file.obj
        # For the marks that hooks add. They may not expect a part of the suite.
        with contextlib.suppress(Exception):
            current.config.hook.pytest_collection_modifyitems(
                session=current, config=current.config, items=list(items_under(file))
            )


def find(chain: tuple[Name, ...]) -> Node:
    assert current is not None
    node: Node = current
    for name in chain:
        known = _children.setdefault(current, []) if node is current else _collect(node)
        if node is current and name not in map(name_of, known):
            known += pytest_private.top_collectors(current, Path(name[1]))
        found = next((child for child in known if name_of(child) == name), None)
        if found is None:
            raise LookupError(f"collecting again in the rank did not find {name[2]} in {name[1]}")
        node = found
    return node


def items_under(node: Node) -> Iterator[pytest.Item]:
    if isinstance(node, pytest.Item):
        yield node
    else:
        for child in _collect(node):
            yield from items_under(child)


def _collect(node: Node) -> list[Node]:
    if node not in _children and isinstance(node, pytest.Collector):
        _children[node] = pytest_private.collect(node)
        for child in _children[node]:
            if isinstance(child, pytest.Item):
                child.ihook.pytest_itemcollected(item=child)
    return _children[node]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides the block's output and warnings, which the pytest process has already shown."""
    with open(os.devnull, "w") as null, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with streams.redirected({1: null.fileno(), 2: null.fileno()}):
            yield
