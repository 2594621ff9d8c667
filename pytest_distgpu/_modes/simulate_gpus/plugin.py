"""Gives the pytest process simulated GPUs. The launcher passes them on to ranks."""

from __future__ import annotations

import threading
from collections.abc import Generator
from typing import Any

import pytest

from ... import _simulate
from ..._core import settings
from ..._core.errors import BadInput
from ..._plugin import options
from ..._plugin.coordinator import Coordinator
from ..._plugin.hookspecs import hookimpl


@hookimpl(tryfirst=True)
def distgpu_before_conftests(config: pytest.Config) -> None:
    if options.value(config, "missing_gpu") == "fail":
        raise pytest.UsageError(
            "--distgpu-missing-gpu=fail asks for real GPUs, and --distgpu-simulate-gpus would "
            "stand in for them: drop one of the two options"
        )
    if settings.simulated_gpus:
        return
    # These variables speak of the real GPUs.
    environment = pytest.MonkeyPatch()
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        environment.delenv(name, raising=False)
    config.add_cleanup(environment.undo)
    try:
        _simulate.install(options.value(config, "simulate_gpus"))
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None
    config.add_cleanup(_simulate.uninstall)


@hookimpl(tryfirst=True)
def distgpu_configure(coordinator: Coordinator) -> None:
    distgpu_before_conftests(coordinator.config)  # in case a conftest file loaded the plugin
    coordinator.register(_Notice(), "distgpu-simulate-gpus")
    coordinator.register(_Threads(), "distgpu-simulate-gpus-threads")


class _Threads:
    """A race or a skip that ends one of a test's threads decides the test. pytest only warns."""

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        from ..._simulate.accesses import StreamRace

        caught: list[BaseException] = []
        outer = threading.excepthook

        def catch(ended: threading.ExceptHookArgs) -> None:
            if isinstance(ended.exc_value, StreamRace | pytest.skip.Exception):
                caught.append(ended.exc_value)
            else:
                outer(ended)

        threading.excepthook = catch
        try:
            return (yield)
        finally:
            threading.excepthook = outer
            if caught:  # also the likely cause, if the test has failed
                raise min(caught, key=lambda error: not isinstance(error, StreamRace))


class _Notice:
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(
            f"distgpu: GPUs were simulated (--distgpu-simulate-gpus={settings.simulated_gpus}); "
            "no test ran on a real GPU"
        )
