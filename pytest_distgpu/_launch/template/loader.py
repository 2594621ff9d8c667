"""Asks templates to load steps, and remembers which steps they could not load."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from ..._core import environment
from ..._core.debug import log
from ..._core.environment import RANK_VARIABLES
from ..._core.messages import Hazard, LoadStep, Prepare, Prepared, RankReadRule
from ..._rank.steps import ImportTorch
from ..devices import inventory
from .branches import Wish
from .handle import Template

_LOAD_LIMIT = 120.0  # seconds
_CHANGES_WITH_EACH_TEST = "PYTEST_CURRENT_TEST"  # libraries ask only whether it is set


class Loader:
    """Loads steps, so that no template has to meet the same hazard twice."""

    def __init__(self) -> None:
        self._refusals: dict[tuple[RankReadRule, str], Hazard] = {}
        self._spoiled_a_branch = False

    def refusal(self, step: LoadStep, rule: RankReadRule) -> Hazard | None:
        """Why templates with this rule cannot load the step, if one has failed to."""
        strict = self._refusals.get(("refuse", step.key))
        if rule == "keep" and strict and not strict.variable:
            return strict
        return self._refusals.get((rule, step.key))

    def load_root(
        self, root: Template, step: LoadStep, rule: RankReadRule, trial: bool, has_tests: bool
    ) -> Prepared | None:
        """Has a root template run a step, if it has not. It is closed if that spoils it."""
        if step.key in root.loaded or not root.alive:
            return None
        request = _request(step, rule, trial, environment.current().env)
        root.channel.send(request)
        return self._answer(root, request, has_tests)

    def load_branches(
        self, ranks: Sequence[tuple[Template, Wish]], step: LoadStep, rule: RankReadRule
    ) -> bool:
        """Has branches run a step side by side, each as the first of its ranks.

        Returns True if the ranks must be given their branches anew.
        """
        lacking = {b: wish for b, wish in reversed(ranks) if step.key not in b.loaded}
        if not lacking:
            return False
        # A trial doubles the time, and a branch is soon replaced. But that must not happen often.
        trial = self._spoiled_a_branch and not isinstance(step, ImportTorch)
        has_tests = ranks[0][1].kind.has_tests
        requests = {b: _request(step, rule, trial, w.env, has_tests) for b, w in lacking.items()}
        for branch, request in requests.items():
            branch.channel.send(request)
        answers = [self._answer(b, request, has_tests) for b, request in requests.items()]
        self._spoiled_a_branch |= any(answer.spoiled for answer in answers)
        refused = any(answer.hazard for answer in answers)
        return refused or any(wish.conflicts(branch) for branch, wish in ranks)

    def _answer(self, template: Template, request: Prepare, has_tests: bool) -> Prepared:
        prepared = template.await_step(request)
        log.debug("loading %s: %s", request.step.key, prepared.hazard or "done")
        environment.rank_readers.update(prepared.rank_readers)
        if prepared.spoiled:
            template.close()
        if prepared.hazard:
            self._refusals[request.rank_reads, request.step.key] = prepared.hazard
            return prepared
        # As in plain pytest, a test file and what it imports are imported once, whatever later
        # tests do to the environment. Only torchrun's variables tell those templates apart.
        names: frozenset[str] = frozenset()
        if not has_tests:
            names = prepared.read - {_CHANGES_WITH_EACH_TEST}
        elif request.rank_reads == "keep":
            names = prepared.read & RANK_VARIABLES
        template.read.update({name: request.process_env.env.get(name) for name in names})
        return prepared


def _request(
    step: LoadStep, rule: RankReadRule, trial: bool, env: Mapping[str, str], seeded: bool = False
) -> Prepare:
    process_env = dataclasses.replace(environment.current(), env=dict(env))
    readers, gpus = environment.rank_readers, len(inventory.take().gpus)
    return Prepare(step, process_env, trial, rule, readers, gpus, _LOAD_LIMIT, seeded)
