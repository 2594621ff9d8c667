"""`--distgpu-unmarked=N`: lets the pytest process collect a suite that was written for torchrun.

The pytest process plays rank 0 of N, with torchrun's variables and groups that have no peers. Code
that notices either rules out a fork, so each rank imports it again, under its true rank.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import socket
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import pytest

from ..._core import environment
from ..._core.environment import RankReads
from ..._core.errors import BadInput
from ..._core.messages import Layout
from ..._core.settings import Settings
from ..._plugin import marks
from ..._plugin.coordinator import Coordinator
from ..._plugin.marks import Request
from . import fake_groups

_PLUGIN = pytest.StashKey["Unmarked"]()
_TO_UNDO = "DISTGPU_UNMARKED_UNDO"
P = ParamSpec("P")
T = TypeVar("T")


def before_conftests(config: pytest.Config, size: int) -> None:
    plugin = config.stash[_PLUGIN] = Unmarked()
    try:
        config.add_cleanup(fake_groups.fake_the_groups(size, plugin.on_group))
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    _set(json.loads(os.environ.pop(_TO_UNDO, "{}")))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        layout = Layout(0, size, master_port=probe.getsockname()[1])
    config.add_cleanup(_set(environment.torchrun_variables(0, size, layout)))
    plugin.startup.enter_context(plugin.loading(config))
    config.add_cleanup(plugin.startup.close)


def register(coordinator: Coordinator) -> None:
    config = coordinator.config
    if _PLUGIN not in config.stash:  # a conftest file loaded us, or set the option
        before_conftests(config, coordinator.settings.unmarked or 1)
    config.stash[_PLUGIN].attach(coordinator)
    config.pluginmanager.register(config.stash[_PLUGIN], "distgpu-unmarked")


class Unmarked:
    def __init__(self) -> None:
        self.startup = contextlib.ExitStack()
        self._coordinator: Coordinator | None = None
        self._groups = 0
        self._know_their_rank: set[object] = set()  # collectors, or the config for the start
        self._earlier: dict[str, str | None] = {}  # variables, as they were before those set them
        self._hide = False

    def attach(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        readers = coordinator.readers
        readers[readers.index(marks.read)] = functools.partial(_read, coordinator)
        if self._groups:
            self.on_group()

    def on_group(self) -> None:
        # The group may be closed again by the end of collection, but its rank was seen.
        self._groups += 1
        if self._coordinator:
            templates = self._coordinator.launcher.templates
            templates.rule_out_fork("a process group is opened on import")

    @contextlib.contextmanager
    def loading(self, node: object) -> Iterator[None]:
        """Variables set by code that knows its rank are rank 0's: other ranks must not get them."""
        before, groups, reads = environment.current().env, self._groups, RankReads().start()
        try:
            yield
        finally:
            reads.stop()
            if reads.first or self._groups > groups:
                self._know_their_rank.add(node)
                for name, _ in before.items() ^ environment.current().env.items():
                    self._earlier.setdefault(name, before.get(name))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        self.startup.close()
        for spec in specs:  # a worker inherits what this process's conftest files have set
            spec.env[_TO_UNDO] = json.dumps(self._earlier)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        self.startup.close()
        coordinator = self._coordinator
        assert coordinator is not None
        # Not before now, when every other mode has put in its own.
        coordinator.run_plan = self._hiding(coordinator.run_plan)
        coordinator.inventory = self._hiding(coordinator.inventory)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, object, object]:
        with self.loading(collector):
            return (yield)

    # Registered after the coordinator, so outside its wrapper.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        # Ranks that import for themselves set their own. Others would be left with none.
        self._hide = not self._know_their_rank.isdisjoint([item.config, *item.listchain()])
        with pytest.MonkeyPatch.context() as patch:
            if self._know_their_rank and self._runs_anywhere(item):
                _leave_skips_to_ranks(item, patch)
            return (yield)

    def _runs_anywhere(self, item: pytest.Item) -> bool:
        """Whether it gets ranks on any machine. Else a skip may be what spares it a refusal."""
        assert self._coordinator is not None
        with contextlib.suppress(BadInput):
            request = self._coordinator.request(item)
            return bool(request and request.unmarked and not item.get_closest_marker("gpu"))
        return False

    def _hiding(self, function: Callable[P, T]) -> Callable[P, T]:
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            restore = _set(self._earlier if self._hide else {})
            try:
                return function(*args, **kwargs)
            finally:
                restore()

        return call


def _leave_skips_to_ranks(item: pytest.Item, patch: pytest.MonkeyPatch) -> None:
    """Conditions were judged here as rank 0, but the test may be meant for another rank."""
    for node in item.listchain():
        patch.setattr(node, "own_markers", [m for m in node.own_markers if m.name != "skipif"])
    for owner in (getattr(item, "cls", None), getattr(item, "function", None)):
        if getattr(owner, "__unittest_skip__", False):
            patch.setattr(owner, "__unittest_skip__", False)


def _read(coordinator: Coordinator, item: pytest.Item, settings: Settings) -> Request | None:
    """Under torchrun every rank sees every GPU, however few there are, and picks its own."""
    request = marks.read(item, settings)
    if request is None or not request.unmarked or request.needs.gpus or settings.device == "cpu":
        return request
    gpus = len(coordinator.inventory().gpus)
    too_few = gpus < (request.needs.world_size or 0)
    if not gpus or (too_few and (settings.device == "cuda" or request.needs.required_backends)):
        return request
    needs = dataclasses.replace(request.needs, gpus=gpus, backend="gloo" if too_few else None)
    return dataclasses.replace(request, needs=needs)


def _set(variables: Mapping[str, str | None]) -> Callable[[], None]:
    """None removes a variable. Returns a way to undo it."""
    before = {name: os.environ.get(name) for name in variables}
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

    def undo() -> None:
        _set(before)

    return undo
