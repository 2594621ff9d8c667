"""Keeps the templates of a run: which route each takes, and what each has loaded."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ..._core import environment
from ..._core import settings as _settings
from ..._core.debug import log
from ..._core.messages import Prepare, Step
from ..._core.policy import Policy
from ..._core.settings import Settings
from ..._rank.steps import ImportTorch, Preload, PreloadModules
from . import hazards
from .handle import Template
from .route import Route, StartMethod

_LOAD_LIMIT = 120.0  # seconds


@dataclass(frozen=True)
class ReadyTemplate:
    """A template that has loaded what it safely can of a job's steps."""

    template: Template
    steps_left: tuple[Step, ...]  # for each rank to run
    route: Route


class Templates:
    """Chooses a job's template, starts it if need be, and has it load the job's steps."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._spawn = settings.start == "spawn" or (
            settings.start == "auto" and sys.platform != "linux"
        )
        self._why = f"--distgpu-start={settings.start}" if settings.start != "auto" else ""
        self._why = self._why or ("fork is not safe on this system" if self._spawn else "")
        self._forked: Template | None = None
        self._forked_read: str | None = None
        self._fresh: dict[bool, Template] = {}  # by whether its ranks get torchrun's variables
        self._refused: dict[tuple[bool, str], str] = {}
        self._learned: list[PreloadModules] = []

    def fork_this_process(self, adopt: Callable[[], None], rank_read: str | None) -> None:
        """Takes the fastest route, if it is safe.

        `rank_read` says how this process has read one of torchrun's variables, if it has. That
        rules the route out for ranks that get them.
        """
        if self._why:
            return
        self._why = hazards.find() or ""
        log.debug("forking pytest: hazard %r, rank read %r", self._why, rank_read)
        if not self._why:
            self._forked, self._forked_read = Template.forked(adopt), rank_read

    def rule_out_fork(self, why: str) -> None:
        if self._forked:
            self._forked.close()
        self._forked, self._why = None, self._why or why

    def will_fork(self, policy: Policy) -> bool:
        """Whether the next ranks are forks of this process."""
        if self._forked and not self._forked.alive:
            self.rule_out_fork(self._forked.with_cause("the first template was lost"))
        return self._forked is not None and not (policy.torchrun_variables and self._forked_read)

    def learn(self, modules: Iterable[str]) -> None:
        """Has templates import, from now on, these modules that ranks imported."""
        known = {name for step in self._learned for name in step.modules}
        if new := tuple(name for name in dict.fromkeys(modules) if name not in known):
            self._learned.append(PreloadModules(new))

    def ready_for(self, steps: Sequence[Step], policy: Policy) -> ReadyTemplate:
        """The template to fork a job's ranks from."""
        preloads = [Preload(name) for name in self._settings.preload]
        while True:
            template = self._choose(policy)
            if self._spawn:
                route = Route(StartMethod.SPAWN, self._why)
                return ReadyTemplate(template, (*preloads, *steps), route)
            chain = () if template is self._forked else steps
            shared: list[Step] = [ImportTorch(_settings.simulated_gpus), *preloads, *self._learned]
            for step in shared:
                self._load(template, step, policy)
            hazard = next(filter(None, (self._load(template, s, policy) for s in chain)), None)
            if template.alive:
                break
        left = tuple(step for step in (*preloads, *chain) if step.key not in template.loaded)
        if template is self._forked:
            return ReadyTemplate(template, left, Route(StartMethod.FORK))
        why = (self._forked_read if self._forked else None) or self._why
        return ReadyTemplate(template, left, Route(StartMethod.FRESH, why, hazard or ""))

    def close(self) -> None:
        for template in filter(None, (self._forked, *self._fresh.values())):
            template.close()
        if self._forked:
            self._why = "the first template was lost"
        self._forked = None
        self._fresh.clear()

    def _choose(self, policy: Policy) -> Template:
        if self.will_fork(policy) and self._forked:
            return self._forked
        has_variables = policy.torchrun_variables
        if has_variables in self._fresh and not self._fresh[has_variables].alive:
            self._fresh.pop(has_variables).close()
        if has_variables not in self._fresh:
            self._fresh[has_variables] = Template.fresh(self._spawn)
        return self._fresh[has_variables]

    def _load(self, template: Template, step: Step, policy: Policy) -> str | None:
        """Has the template run a step. Returns why it did not, if it did not."""
        has_variables = policy.torchrun_variables
        if step.key in template.loaded or (has_variables, step.key) in self._refused:
            return self._refused.get((has_variables, step.key))
        if not template.alive:
            return "the template was lost"
        # torch's own modules are nearly always safe, and too slow to import twice.
        trial = not isinstance(step, ImportTorch | PreloadModules)
        watched = has_variables or template is self._forked
        request = Prepare(step, environment.current(), trial, watched, _LOAD_LIMIT)
        prepared = template.prepare(request)
        log.debug("loading %s: %s", step.key, prepared)
        if prepared.hazard:
            self._refused[has_variables, step.key] = prepared.hazard
        if prepared.spoiled:
            template.close()
            if template is self._forked:
                self._forked, self._why = None, prepared.hazard or ""
            elif isinstance(step, ImportTorch):
                self._spawn, self._why = True, f"on importing torch, {prepared.hazard}"
        return prepared.hazard
