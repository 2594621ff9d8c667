"""Gives the pytest process simulated GPUs. The launcher passes them on to ranks."""

from __future__ import annotations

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


class _Notice:
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(
            f"distgpu: GPUs were simulated (--distgpu-simulate-gpus={settings.simulated_gpus}); "
            "no test ran on a real GPU"
        )
