"""The ways in which ranks can be started."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class StartMethod(enum.Enum):
    """Where a rank comes from, the fastest first."""

    FORK = "fork"  # a fork of a fork of the pytest process
    FRESH = "fresh"  # a fork of a new interpreter
    SPAWN = "spawn"  # a new interpreter of its own


@dataclass(frozen=True)
class StartRoute:
    """How the ranks of one launch were started, and why not in a faster way."""

    method: StartMethod
    reason: str = ""
    import_hazard: str = ""  # why each rank imports the tests, if the template could not
    reused: bool = False
    per_rank: bool = False  # ranks came from different templates
    advice: tuple[str, ...] = ()  # summary lines on what made the start slow

    def __str__(self) -> str:
        parts = [f"{self.method.value} ({self.reason})" if self.reason else self.method.value]
        if self.per_rank:
            parts.append("a template for each rank")
        if self.import_hazard:
            why = "" if self.advice else f" ({self.import_hazard})"
            parts.append(f"ranks import the tests{why}")
        if self.reused:
            parts.append("ranks reused")
        return ", ".join(parts)
