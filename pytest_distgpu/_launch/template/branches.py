"""Branches: templates that serve only some ranks or some jobs.

The *root* template loads only what is the same for every rank of every job. A *branch* is a fork
of it that may load more: code that reads the rank, and libraries that jobs would import for
themselves. It remembers what that loading saw, and serves only ranks that would have seen the same.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ..._core.environment import RANK_VARIABLES
from .handle import Template

MOST_BRANCHES = 8


@dataclass(frozen=True)
class Kind:
    """What a rank's branch must have been made for."""

    root: Template | None  # None for a new interpreter
    has_variables: bool  # torchrun's
    own_code: frozenset[str]
    hash_seed: int | None = None


@dataclass(frozen=True)
class Wish:
    """What one rank asks of a branch."""

    kind: Kind
    env: Mapping[str, str]
    # Variables that the branch must not have read, since no one value would be right.
    unread: Collection[str]


@dataclass(eq=False)
class Branch:
    """A template, and what its ranks must agree with."""

    template: Template
    kind: Kind
    read: dict[str, str | None]  # variables, with the values that loading saw
    files: dict[str, object] = field(default_factory=dict)  # the user's, with their stamps

    def suits(self, wish: Wish) -> bool:
        return self.kind == wish.kind and all(
            wish.env.get(name) == value and name not in wish.unread
            for name, value in self.read.items()
        )

    def note_files(self, files: Collection[str]) -> None:
        self.files.update({file: _stamp(file) for file in files})

    @property
    def usable(self) -> bool:
        return self.template.alive and all(_stamp(f) == old for f, old in self.files.items())


class Branches:
    """Keeps at most MOST_BRANCHES, and gives each rank of a job one that suits it."""

    def __init__(self, start: Callable[[Kind], Template]) -> None:
        self._start = start
        self._all: list[Branch] = []  # the most recently used last

    def assign(
        self, wishes: Sequence[Wish], steps: Collection[str], varying: Collection[str]
    ) -> list[Branch | None]:
        """A branch for each wish, or None once a job has taken all that there may be.

        `steps` are the keys of what the job needs, and `varying` are those of torchrun's variables
        that loading it is known to read. Ranks that differ in one get different branches at once.
        """
        for branch in [branch for branch in self._all if not branch.usable]:
            self._drop(branch)
        chosen: list[Branch | None] = []
        names = set(varying)
        for wish in wishes:
            found = max(
                (branch for branch in self._all if branch.suits(wish)),
                key=lambda b: (len(b.template.loaded.intersection(steps)), b in chosen),
                default=None,
            )
            picked = found or self._new(wish, spared=chosen)
            if picked:
                if not picked.template.loaded.issuperset(steps):
                    picked.read.update({name: wish.env.get(name) for name in names})
                names |= picked.read.keys() & RANK_VARIABLES
                self._all.remove(picked)
                self._all.append(picked)
            chosen.append(picked)
        return chosen

    def close(self) -> None:
        while self._all:
            self._drop(self._all[-1])

    def _new(self, wish: Wish, spared: Collection[Branch | None]) -> Branch | None:
        if len(self._all) == MOST_BRANCHES:
            oldest = next((branch for branch in self._all if branch not in spared), None)
            if oldest is None:
                return None
            self._drop(oldest)
        self._all.append(Branch(self._start(wish.kind), wish.kind, {}))
        return self._all[-1]

    def _drop(self, branch: Branch) -> None:
        self._all.remove(branch)
        branch.template.close()


def _stamp(file: str) -> object:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
