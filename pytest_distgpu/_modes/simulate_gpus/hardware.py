"""Simulated GPUs as the launcher's hardware. Ranks import this module, so it needs no pytest."""

from __future__ import annotations

from dataclasses import dataclass

from ..._core.settings import Keywords, Settings
from ..._launch.devices import hardware, inventory
from ..._launch.devices.choice import Inventory
from ..._rank.steps import ImportTorch


@dataclass(frozen=True)
class SimulatedHardware(hardware.Hardware):
    """A machine with `count` simulated GPUs."""

    count: int
    uses_driver = False

    def install(self) -> None:
        """Gives this process the GPUs, for good. Raises BadInput if they cannot be simulated."""
        from ... import _simulate

        _simulate.install(self.count)
        hardware.current = self

    def inventory(self) -> Inventory:
        import torch

        gpus = inventory.name_gpus([""] * torch.cuda.device_count())
        return Inventory(gpus, inventory.backends(), inventory.asan(), simulated=True)

    def import_step(self) -> ImportTorch:
        return ImportTorch(self.install)

    def before_job(self, keywords: Keywords, settings: Settings) -> Configure:
        return Configure(
            keywords.gpu_memory or settings.gpu_memory,
            keywords.strict is not False,
            settings.allow_races_in,
        )


@dataclass(frozen=True)
class Configure:
    """Sets the simulator up for one job, when called."""

    memory: int
    check_races: bool
    allow_races_in: tuple[str, ...]

    def __call__(self) -> None:
        from ... import _simulate

        _simulate.configure(self.memory, self.check_races, self.allow_races_in)
