"""Simulated GPUs as the launcher's hardware. Ranks import this module, so it needs no pytest."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from ... import _simulate
from ..._child import start
from ..._core import simulation
from ..._core.settings import Keywords, Settings
from ..._rank.steps import ImportTorch
from . import hardware, inventory
from .choice import Inventory


@dataclass(frozen=True)
class SimulatedHardware(hardware.Hardware):
    """A machine with `count` simulated GPUs."""

    count: int
    uses_driver = False

    def install(self) -> None:
        """Gives this process the GPUs, for good. Raises BadInput if they cannot be simulated."""
        start.equip(self.count)
        hardware.current = self

    def inventory(self) -> Inventory:
        import torch

        gpus = inventory.name_gpus([""] * torch.cuda.device_count())
        return Inventory(gpus, inventory.backends(), inventory.asan(), simulated=True)

    def import_step(self) -> ImportTorch:
        return ImportTorch(self.install)

    def before_job(self, keywords: Keywords, settings: Settings) -> Configure:
        return Configure(
            simulation.Simulation(
                self.count,
                keywords.gpu_memory or settings.gpu_memory,
                keywords.strict or (keywords.check is not False and not settings.no_check),
                keywords.strict,
                settings.allow_races_in,
            )
        )


@dataclass(frozen=True)
class Configure:
    """When called, sets the simulator up for one job, in this process and in its children."""

    wanted: simulation.Simulation

    def __call__(self, in_pytest: bool = False) -> None:
        wanted = self.wanted
        _simulate.configure(wanted.memory, wanted.strict is not False, wanted.allow_races_in)
        if outer := simulation.inherited() or simulation.current:
            wanted = dataclasses.replace(wanted, directory=outer.directory, owner=outer.owner)
        simulation.pass_on(wanted)
        start.become_tester(in_pytest)
