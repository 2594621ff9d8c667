"""Gives the pytest process simulated GPUs. The launcher passes them on to ranks."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Generator

import pytest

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
    services.register(_Threads(), "distgpu-simulate-gpus-threads")
    services.register(Children(services, config.stash[_DIRECTORY]), "distgpu-simulate-children")


class _EachTest:
    """Configures the pytest process's simulator before each test."""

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


class _Threads:
    """A race or a skip that ends one of a test's threads decides the test. pytest only warns."""

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        from ..._simulate.races import StreamRace, raise_unraised

        caught: list[BaseException] = []
        outer = threading.excepthook

        def catch(ended: threading.ExceptHookArgs) -> None:
            if isinstance(ended.exc_value, StreamRace | pytest.skip.Exception):
                caught.append(ended.exc_value)
            else:
                outer(ended)

        threading.excepthook = catch
        try:
            yield
            raise_unraised()
        finally:
            threading.excepthook = outer
            if caught:  # also the likely cause, if the test has failed
                raise min(caught, key=lambda error: not isinstance(error, StreamRace))
