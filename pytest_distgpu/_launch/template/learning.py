"""Learns from ranks' imports: torch's modules go into templates, and slow others get a hint."""

from __future__ import annotations

from collections.abc import Iterable

from ..._core import notices
from ..._rank.steps import PreloadModules
from .libraries import is_shareable


class Learned:
    """The submodules of torch that jobs have needed so far, as steps for every template."""

    def __init__(self) -> None:
        self.steps: list[PreloadModules] = []
        self._known: set[str] = set()
        self._slow: set[str] = set()

    def add(self, modules: Iterable[str]) -> None:
        """Adds a step for those of `modules` that are torch's, and new."""
        torchs = (name for name in modules if name.startswith("torch.") and is_shareable(name))
        if new := tuple(name for name in torchs if name not in self._known):
            self._known.update(new)
            self.steps.append(PreloadModules(new))

    def add_slow(self, modules: Iterable[str]) -> None:
        """Takes one job's slow imports, and names those that an earlier job has paid for too."""
        for name in filter(is_shareable, modules):
            if name in self._slow and not name.startswith("torch."):
                notices.add(
                    f"{name} is slow to import, and each rank imported it for itself; "
                    "name it in the ini option distgpu_preload to import it once"
                )
            self._slow.add(name)
