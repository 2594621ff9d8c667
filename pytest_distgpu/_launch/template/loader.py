"""Asks templates to load steps, and remembers what came of each step."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from ..._core import environment
from ..._core.debug import log
from ..._core.environment import RANK_VARIABLES
from ..._core.messages import Hazard, Prepare, Prepared, RankReadRule, Step
from ..._rank.steps import ImportTorch
from ..devices import inventory
from .branches import Branch, Wish
from .handle import Template

_LOAD_LIMIT = 120.0  # seconds
_CHANGES_WITH_EACH_TEST = "PYTEST_CURRENT_TEST"  # libraries ask only whether it is set


class Loader:
    """Loads steps, so that no template has to meet the same hazard twice."""

    def __init__(self) -> None:
        self._refusals: dict[tuple[RankReadRule, str], Hazard] = {}
        # For optional steps: the variables that each read when it first ran, but for torchrun's.
        self._read: dict[str, dict[str, str | None]] = {}
        self._spoiled_a_branch = False

    def refusal(self, step: Step, rule: RankReadRule) -> Hazard | None:
        """Why templates with this rule cannot load the step, if one has failed to."""
        strict = self._refusals.get(("refuse", step.key))
        if rule == "keep" and strict and not strict.variable:
            return strict
        return self._refusals.get((rule, step.key))

    def fitting(
        self, certain: Sequence[Step], learned: Sequence[Step], wish: Wish, rule: RankReadRule
    ) -> list[Step]:
        """The optional steps to load for a job: its `certain` imports, and `learned` ones."""

        def read_by(steps: Sequence[Step]) -> list[tuple[str, str | None]]:
            return [pair for step in steps for pair in self._read.get(step.key, {}).items()]

        steps = [*certain, *learned]
        # All or none, since a package that is left out would come in with another.
        if any(name in wish.unread for name, _ in read_by(steps)):
            return []
        # The job may not need these at all, so they are not worth loading again.
        if any(wish.env.get(name) != value for name, value in read_by(learned)):
            steps = list(certain)
        # An import that is left to the ranks may prepare the ground for those after it.
        if any(self.refusal(step, rule) for step in certain):
            return list(itertools.takewhile(lambda step: not self.refusal(step, rule), certain))
        return [step for step in steps if not self.refusal(step, rule)]

    def load_root(
        self, root: Template, step: Step, rule: RankReadRule, trial: bool
    ) -> Prepared | None:
        """Has a root template run a step, if it has not. It is closed if that spoils it."""
        if step.key in root.loaded or not root.alive:
            return None
        request = _request(step, rule, trial)
        root.channel.send(request)
        return self._answer(root, request)

    def load_branches(
        self, ranks: Sequence[tuple[Branch, Wish]], step: Step, rule: RankReadRule, optional: bool
    ) -> bool:
        """Has branches run a step side by side, each as the first of its ranks.

        Returns True if the ranks must be given their branches anew.
        """
        # A trial doubles the time, and a branch is soon replaced. But that must not happen often.
        trial = self._spoiled_a_branch and not isinstance(step, ImportTorch)
        request = _request(step, rule, trial)
        request = dataclasses.replace(request, optional=optional, seeded=not optional)
        lacking = {b: wish for b, wish in reversed(ranks) if step.key not in b.template.loaded}
        for branch, wish in lacking.items():
            process_env = dataclasses.replace(request.process_env, env=dict(wish.env))
            branch.template.channel.send(dataclasses.replace(request, process_env=process_env))
        refused = False
        for branch, wish in lacking.items():
            prepared = self._answer(branch.template, request)
            self._spoiled_a_branch |= prepared.spoiled
            refused |= prepared.hazard is not None
            if prepared.hazard is None:
                self._note(branch, wish, request, prepared)
        return refused or (bool(lacking) and not all(b.suits(wish) for b, wish in ranks))

    def _note(self, branch: Branch, wish: Wish, request: Prepare, prepared: Prepared) -> None:
        names = prepared.read & RANK_VARIABLES if request.rank_reads == "keep" else frozenset()
        if request.optional:  # a test file is imported once, but this would be in each rank
            others = prepared.read - names - {_CHANGES_WITH_EACH_TEST}
            seen = self._read.setdefault(request.step.key, {})
            seen.update({name: wish.env.get(name) for name in others - seen.keys()})
            names |= others
            branch.note_files(prepared.own_files)
        branch.read.update({name: wish.env.get(name) for name in names})

    def _answer(self, template: Template, request: Prepare) -> Prepared:
        prepared = template.await_step(request)
        log.debug("loading %s: %s", request.step.key, prepared.hazard or "done")
        environment.rank_readers.update(prepared.rank_readers)
        if prepared.hazard:
            self._refusals[request.rank_reads, request.step.key] = prepared.hazard
        if prepared.spoiled:
            template.close()
        return prepared


def _request(step: Step, rule: RankReadRule, trial: bool) -> Prepare:
    readers, gpus = environment.rank_readers, len(inventory.take().gpus)
    return Prepare(step, environment.current(), trial, rule, readers, gpus, _LOAD_LIMIT)
