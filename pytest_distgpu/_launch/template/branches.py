"""Templates that serve only some ranks or some jobs.

A *root* template loads only what is the same for all ranks. A *branch* is a fork of it that may
load more: code that reads the rank, and the packages that one kind of job begins by importing. A
template remembers the variables that its loading read, and serves only ranks with the same values.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ..._core import notices
from ..._core.environment import RANK_VARIABLES
from .handle import Template

MOST_BRANCHES = 8


@dataclass(frozen=True)
class TemplateKind:
    """What a template must have been made for, to serve a rank."""

    root: Template | None  # the template that it is a fork of, or None for a new interpreter
    hash_seed: int  # of a new interpreter
    has_variables: bool  # whether its ranks get torchrun's
    has_tests: bool  # whether it imports test files
    packages: frozenset[str] = frozenset()  # the files of those that it imports ahead of jobs


@dataclass(frozen=True)
class Wish:
    """What one rank asks of a template."""

    kind: TemplateKind
    env: Mapping[str, str]

    def conflicts(self, template: Template) -> list[str]:
        """The variables of which the template has read another value than this rank's."""
        return [name for name, value in template.read.items() if self.env.get(name) != value]


class TemplateCache:
    """Starts templates on demand, and keeps the `most` that were used last."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._kinds: dict[Template, TemplateKind] = {}  # the most recently used last

    def assign(
        self, wishes: Sequence[Wish], steps: Collection[str] = (), varying: Collection[str] = ()
    ) -> list[Template | None]:
        """A template for each wish, or None once a job has taken all that there may be.

        `steps` are the keys of what the job needs, and `varying` are those of torchrun's variables
        that loading it is known to read. Ranks that differ in one get different templates at once.
        """
        for template in [template for template in self._kinds if not template.alive]:
            self._drop(template)
        chosen: list[Template | None] = []
        names = set(varying)
        for wish in wishes:
            picked = max(
                (t for t in self._of_kind(wish.kind) if not wish.conflicts(t)),
                key=lambda t: (len(t.loaded.intersection(steps)), t in chosen),
                default=None,
            )
            picked = picked or self._new(wish, spared=chosen)
            if picked:
                if not picked.loaded.issuperset(steps):
                    picked.read.update({name: wish.env.get(name) for name in names})
                names |= picked.read.keys() & RANK_VARIABLES
                self._kinds[picked] = self._kinds.pop(picked)
            chosen.append(picked)
        return chosen

    def close(self) -> None:
        for template in reversed([*self._kinds]):
            self._drop(template)

    def _of_kind(self, kind: TemplateKind) -> list[Template]:
        return [template for template, made_for in self._kinds.items() if made_for == kind]

    def _new(self, wish: Wish, spared: Collection[Template | None]) -> Template | None:
        for latest in self._of_kind(wish.kind)[-1:]:
            if changed := sorted(set(wish.conflicts(latest)) - RANK_VARIABLES):
                notices.add(
                    f"{changed[0]} is read on import, so each of its values cost a new template"
                )
        if len(self._kinds) == self._most:
            oldest = next((template for template in self._kinds if template not in spared), None)
            if oldest is None:
                return None
            self._drop(oldest)
        root = wish.kind.root
        template = root.copy() if root else Template.fresh(wish.kind.hash_seed)
        self._kinds[template] = wish.kind
        return template

    def _drop(self, template: Template) -> None:
        del self._kinds[template]
        template.close()
