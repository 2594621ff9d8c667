"""Gives the pytest process simulated GPUs. The launcher passes them on to ranks."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Generator

import pytest

from ..._check.call_text import Finding
from ..._child import connection
from ..._commands import machine
from ..._core import notices, simulation
from ..._core.errors import BadInput
from ..._core.settings import Keywords, Settings
from ..._launch.devices import hardware
from ..._launch.devices.simulated import SimulatedHardware
from ..._plugin import options
from ..._plugin.hookspecs import Services, hookimpl
from ..._rank import context
from .children import Children

_DIRECTORY = pytest.StashKey[str]()


@hookimpl(tryfirst=True)
def distgpu_before_conftests(config: pytest.Config) -> None:
    if options.value(config, "missing_gpu") == "fail":
        raise pytest.UsageError(
            "--distgpu-missing-gpu=fail asks for real GPUs, and --distgpu-simulate-gpus would "
            "stand in for them: drop one of the two options"
        )
    if _DIRECTORY in config.stash:
        return
    count = options.value(config, "simulate_gpus")
    memory = options.value(config, "gpu_memory") or Settings.gpu_memory
    connection.disconnect()  # if this process was a child, it now watches its own
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    offer = machine.offered(simulation.Simulation(count, memory))
    config.stash[_DIRECTORY] = stack.enter_context(offer)
    try:
        SimulatedHardware(count).install()
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None


@hookimpl(tryfirst=True)
def distgpu_configure(services: Services) -> None:
    config = services.config
    distgpu_before_conftests(config)  # in case a conftest file loaded the plugin
    simulated = hardware.current
    assert isinstance(simulated, SimulatedHardware)
    simulated.before_job(Keywords(), services.settings)(in_pytest=True)
    notices.add(
        f"GPUs were simulated (--distgpu-simulate-gpus={simulated.count}); "
        "no test ran on a real GPU"
    )
    if (visible := len(simulated.inventory().gpus)) < simulated.count:
        value = os.environ.get("CUDA_VISIBLE_DEVICES")
        notices.add(f"CUDA_VISIBLE_DEVICES={value!r} left {visible} of those GPUs visible")
    services.register(_EachTest(services, simulated), "distgpu-simulate-gpus")
    services.register(Children(services, config.stash[_DIRECTORY]), "distgpu-simulate-children")


class _EachTest:
    """Configures the pytest process's simulator before each test, and hears what it finds."""

    def __init__(self, services: Services, simulated: SimulatedHardware) -> None:
        self._services, self._simulated = services, simulated

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if context.current:  # a rank that is a fork of pytest has this hook too
            return
        keywords = Keywords()
        with contextlib.suppress(BadInput):  # the test fails for that by itself
            wanted = self._services.requirements(item)
            if wanted and not wanted.needs.world_size:  # else its keywords are for its ranks
                keywords = wanted.keywords
        self._simulated.before_job(keywords, self._services.settings)(in_pytest=True)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None]:
        """A race or a skip decides the test, even if a thread or an `except` has swallowed it."""
        __tracebackhide__ = True
        from ..._simulate import races, unsupported

        found: list[Finding] = []
        reasons: list[str] = []
        outer = threading.excepthook

        def warn_of_others(ended: threading.ExceptHookArgs) -> None:
            if not isinstance(ended.exc_value, races.StreamRace | pytest.skip.Exception):
                outer(ended)

        threading.excepthook = warn_of_others
        races.listeners.append(found.append)
        unsupported.listeners.append(reasons.append)
        try:
            yield
            races.raise_unraised()
        except races.StreamRace:
            found.clear()  # it has the better traceback
            reasons.clear()
            raise
        finally:  # also the likely cause, if the test has failed
            threading.excepthook = outer
            races.listeners.remove(found.append)
            unsupported.listeners.remove(reasons.append)
            if found:
                raise races.StreamRace(f"{found[0].summary}\n\n{found[0].text}")
            if reasons and not isinstance(sys.exc_info()[1], pytest.skip.Exception):
                pytest.skip(reasons[0])
