"""Gives a node its part: node 0 runs pytest's loop, and the others set up the tests it assigns."""

from __future__ import annotations

import contextlib
import functools
import os
import sys

import pytest

from ..._core.errors import BadInput
from ..._plugin.hookspecs import Services, hookimpl
from .cluster import torchrun
from .cluster.follower import Follower
from .cluster.leader import Leader
from .cluster.messages import Goodbye
from .cluster.torchrun import Place
from .following import Following
from .leading import Leading
from .quiet import Quiet

_PLACE = pytest.StashKey[Place]()
_NODE = "distgpu-node"


@hookimpl(tryfirst=True)  # other modes must not see torchrun's variables
def distgpu_before_conftests(config: pytest.Config) -> None:
    """Reads torchrun's variables and hides them: to the project's code, pytest is no rank."""
    if _PLACE in config.stash:
        return
    with contextlib.suppress(BadInput):  # said on configuring, after `--help` has had its turn
        place = config.stash[_PLACE] = torchrun.read(os.environ)
        config.add_cleanup(functools.partial(os.environ.update, torchrun.withdraw(os.environ)))
        config.add_cleanup(functools.partial(_tell_of_a_failed_start, config, place))
        if place.node:
            config.pluginmanager.register(Quiet(config, place), "distgpu-quiet")


@hookimpl
def distgpu_configure(services: Services) -> None:
    config = services.config
    if _only_prints(config):
        return
    distgpu_before_conftests(config)
    if config.getoption("dist", "no") != "no" and config.getoption("tx", None):
        raise pytest.UsageError("--distgpu-multinode runs one test at a time: use -n 0")
    if services.settings.reuse:
        raise pytest.UsageError("--distgpu-multinode cannot reuse ranks: drop --distgpu-reuse")
    try:
        place = config.stash.get(_PLACE, None) or torchrun.read(os.environ)
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    services.register((Following if place.node else Leading)(services, place), _NODE)


def _only_prints(config: pytest.Config) -> bool:
    return any(config.getoption(name, False) for name in ("help", "version", "markers"))


def _tell_of_a_failed_start(config: pytest.Config, place: Place) -> None:
    """Tells the other nodes, which would take our silence for slow collection and wait."""
    if not config.pluginmanager.has_plugin(_NODE) and not _only_prints(config):
        reason = f"its pytest did not start: {sys.exc_info()[1] or 'see its output'}"
        end = Follower(place) if place.node else Leader(place, print)
        end.close(Goodbye(int(pytest.ExitCode.USAGE_ERROR), reason))
