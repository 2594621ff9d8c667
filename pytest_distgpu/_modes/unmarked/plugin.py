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
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import pytest

from ..._core import environment
from ..._core.environment import NodeLayout, RankReads, set_variables
from ..._core.errors import BadInput
from ..._core.policy import Policy
from ..._core.settings import Settings, world_size
from ..._launch.devices.choice import Inventory, Needs
from ..._plugin import options, requirements
from ..._plugin.hookspecs import Services, hookimpl
from ..._plugin.requirements import Requirements
from . import fake_groups

_PLUGIN = pytest.StashKey["Unmarked"]()
_TO_UNDO = "DISTGPU_UNMARKED_UNDO"
_TORCHRUN = Policy(
    all_fixtures_per_rank=True,
    params_from_pytest=False,
    ranks_judge_skip_marks=True,
    check_world_size_name=False,
)


@hookimpl
def distgpu_before_conftests(config: pytest.Config) -> None:
    size = options.value(config, "unmarked")
    plugin = config.stash[_PLUGIN] = Unmarked(size)
    try:
        config.add_cleanup(fake_groups.fake_the_groups(size, plugin.on_group))
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    set_variables(json.loads(os.environ.pop(_TO_UNDO, "{}")))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        layout = NodeLayout(0, size, master_port=probe.getsockname()[1])
    undo = contextlib.ExitStack()
    undo.callback(set_variables, set_variables(environment.torchrun_variables(0, size, layout)))
    config.add_cleanup(undo.close)
    plugin.startup.enter_context(plugin.loading(config))
    config.add_cleanup(plugin.startup.close)


@hookimpl
def distgpu_configure(services: Services) -> None:
    config, settings = services.config, services.settings
    try:
        world_size("distgpu_unmarked", settings.modes["unmarked"], settings)
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    if _PLUGIN not in config.stash:  # a conftest file loaded us, or set the option
        distgpu_before_conftests(config)
    config.stash[_PLUGIN].attach(services)


class Unmarked:
    """Gives each unmarked test `size` ranks, and hides what rank 0's imports set from them."""

    def __init__(self, size: int) -> None:
        self.startup = contextlib.ExitStack()
        self._size = size
        self._services: Services | None = None
        self._groups = 0
        self._know_their_rank: set[object] = set()  # collectors, or the config for the start
        self._earlier: dict[str, str | None] = {}  # variables, as they were before those set them
        self._hide = False

    def attach(self, services: Services) -> None:
        self._services = services
        services.register(self, "distgpu-unmarked")
        if self._groups:
            self.on_group()

    @hookimpl
    def distgpu_requirements(self, item: pytest.Item, settings: Settings) -> Requirements | None:
        marked = requirements.read(item, settings)
        if not isinstance(item, pytest.Function) or (marked and marked.needs.world_size):
            return marked
        wanted = requirements.read(item, settings, default_size=self._size)
        assert wanted is not None
        fit = functools.partial(_with_every_gpu, settings)
        return dataclasses.replace(wanted, policy=_TORCHRUN, fit=fit)

    @hookimpl(wrapper=True)
    def distgpu_inventory(self) -> Generator[None, object, object]:
        with self._without_rank_0s_variables():
            return (yield)

    @hookimpl(wrapper=True)
    def distgpu_launch(self) -> Generator[None, object, object]:
        __tracebackhide__ = True
        with self._without_rank_0s_variables():
            return (yield)

    def on_group(self) -> None:
        """Rules out a fork, since code opened a group while it was imported."""
        # The group may be closed again by the end of collection, but its rank was seen.
        self._groups += 1
        if self._services:
            self._services.launcher.rule_out_fork("a process group is opened on import")

    @contextlib.contextmanager
    def loading(self, node: object) -> Iterator[None]:
        """Notes the variables that code which knows its rank sets: they are rank 0's alone."""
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
        # Hide rank 0's variables only from ranks that will import that code and set their own.
        self._hide = not self._know_their_rank.isdisjoint([item.config, *item.listchain()])
        with pytest.MonkeyPatch.context() as patch:
            if self._know_their_rank and self._runs_anywhere(item):
                _leave_skips_to_ranks(item, patch)
            return (yield)

    def _runs_anywhere(self, item: pytest.Item) -> bool:
        """Whether it gets ranks on any machine. Else a skip may be what spares it a refusal."""
        assert self._services is not None
        with contextlib.suppress(BadInput):
            wanted = self._services.requirements(item)
            return bool(
                wanted and wanted.policy is _TORCHRUN and not item.get_closest_marker("gpu")
            )
        return False

    @contextlib.contextmanager
    def _without_rank_0s_variables(self) -> Iterator[None]:
        before = set_variables(self._earlier if self._hide else {})
        try:
            yield
        finally:
            set_variables(before)


def _leave_skips_to_ranks(item: pytest.Item, patch: pytest.MonkeyPatch) -> None:
    """Drops skip conditions here: they were judged as rank 0, and the test may be for another."""
    for node in item.listchain():
        patch.setattr(node, "own_markers", [m for m in node.own_markers if m.name != "skipif"])
    for owner in (getattr(item, "cls", None), getattr(item, "function", None)):
        if getattr(owner, "__unittest_skip__", False):
            patch.setattr(owner, "__unittest_skip__", False)


def _with_every_gpu(settings: Settings, needs: Needs, machine: Inventory) -> Needs:
    """Asks for all GPUs: under torchrun every rank sees them, however few, and picks its own."""
    if needs.gpus or settings.device == "cpu":
        return needs
    gpus = len(machine.gpus)
    too_few = gpus < (needs.world_size or 0)
    if not gpus or (too_few and (settings.device == "cuda" or needs.required_backends)):
        return needs
    return dataclasses.replace(needs, gpus=gpus, backend="gloo" if too_few else None)
