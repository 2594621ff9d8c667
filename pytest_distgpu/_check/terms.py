"""Who this process is among the ranks, and by which rules its calls are judged."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Terms:
    """The terms on which one job is checked.

    Attributes:
        rank: This process's rank in the default group.
        world_size: The size that a default group must have for its calls to be compared.
        timeout: The job's limit in seconds. A wait with a shorter limit is no deadlock.
        strict: True applies NCCL's rules to gloo groups too. False turns off those rules and the
            search for missing waits. None applies them where NCCL is used, or stood for.
        stands_for_nccl: The job is meant for NCCL, and gloo is our choice and not the user's.
        allow_races_in: Packages or modules whose own races are listed, and fail no test.
    """

    rank: int = 0
    world_size: int = 1
    timeout: float = math.inf
    strict: bool | None = False
    stands_for_nccl: bool = False
    allow_races_in: tuple[str, ...] = ()

    @property
    def opted_out(self) -> bool:
        return self.strict is False


def package_among(module: str, packages: Iterable[str]) -> str | None:
    """The package or module of those that holds `module`, if one does."""
    return next((name for name in packages if f"{module}.".startswith(f"{name}.")), None)


current = Terms()
gpus_are_simulated = False  # for good, once `_simulate` has been installed
