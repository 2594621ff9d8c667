"""Remembers what ranks had to import, so that templates import it for later ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from ..._core.messages import Step
from ..._rank.steps import PreloadModules
from .libraries import is_shareable

# A rank loads bits of these to report a failure, which is no reason for another template.
_REPORTING = frozenset({"_pytest", "pygments", "pluggy", "coverage"})


class Learned:
    """Installed modules that ranks have imported, as steps."""

    def __init__(self) -> None:
        self.common: list[Step] = []  # safe in every template
        # Other packages, by the file of the job: they may be slow, and most jobs need none.
        self._libraries: dict[str, list[PreloadModules]] = defaultdict(list)
        self._known: dict[str | None, set[str]] = defaultdict(set)

    def add(self, modules: Collection[str], origin: str) -> None:
        self.add_torch(modules)
        # A step for each package, so that one which no template can take holds back no other.
        packages: dict[str, list[str]] = defaultdict(list)
        for name in self._new(modules, origin):
            packages[name.partition(".")[0]].append(name)
        for package, names in packages.items():
            if package != "torch" and package not in _REPORTING:
                self._libraries[origin].append(PreloadModules(tuple(names)))

    def add_torch(self, modules: Iterable[str]) -> None:
        self.add_common(name for name in modules if name.startswith("torch."))

    def add_common(self, modules: Iterable[str]) -> None:
        if new := self._new(modules, None):
            self.common.append(PreloadModules(new))

    def libraries(self, origin: str, present: Collection[str]) -> list[Step]:
        """The steps for a job of that file, less those whose modules are all `present`."""
        steps = self._libraries[origin]
        return [step for step in steps if not all(name in present for name in step.modules)]

    def _new(self, modules: Iterable[str], scope: str | None) -> tuple[str, ...]:
        new = tuple(n for n in modules if n not in self._known[scope] and is_shareable(n))
        self._known[scope].update(new)
        return new
