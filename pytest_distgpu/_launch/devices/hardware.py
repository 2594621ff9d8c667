"""What a mode may replace of the machine on which ranks run.

The choice holds for the whole process, since `run()` must see it too, also inside a rank.
"""

from __future__ import annotations

from collections.abc import Callable

from ..._core.settings import Keywords, Settings
from ..._rank.steps import ImportTorch
from .choice import Inventory


class Hardware:
    """This machine as it is. A mode overrides what differs, and assigns its own to `current`."""

    uses_driver = True  # if so, a process that has started CUDA cannot be forked

    def inventory(self) -> Inventory | None:
        """The devices on offer, or None for those that the machine's driver reports."""
        return None

    def import_step(self) -> ImportTorch:
        """The first step of each template and rank, which may add devices to torch."""
        return ImportTorch()

    def before_job(self, keywords: Keywords, settings: Settings) -> Callable[[], None] | None:
        """What each rank, new or reused, calls before a job. It travels as a pickle."""
        return None


current = Hardware()
