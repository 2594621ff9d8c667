"""Keeps the templates of a run: which route each takes, and what each has loaded."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence

from ..._core import environment
from ..._core.messages import Prepare, Step
from ..._core.settings import Settings
from ..._rank.steps import ImportTorch, Learn, Preload
from . import hazards
from .handle import Template

_LOAD_LIMIT = 120.0  # seconds


class Templates:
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
        self._learned: list[Learn] = []

    def fork_this_process(self, adopt: Callable[[], None], rank_read: str | None) -> None:
        """Takes the fastest route, if it is safe. `rank_read` rules it out for ranked jobs."""
        if self._why:
            return
        self._why = hazards.find() or ""
        if not self._why:
            self._forked, self._forked_read = Template.forked(adopt), rank_read

    def rule_out_fork(self, why: str) -> None:
        if self._forked:
            self._forked.close()
        self._forked, self._why = None, self._why or why

    def will_fork(self, ranked: bool) -> bool:
        """Whether the next ranks are forks of this process."""
        if self._forked and not self._forked.alive:
            self.rule_out_fork("the first template was lost")
        return self._forked is not None and not (ranked and self._forked_read)

    def learn(self, modules: Iterable[str]) -> None:
        known = {name for step in self._learned for name in step.modules}
        if new := tuple(name for name in dict.fromkeys(modules) if name not in known):
            self._learned.append(Learn(new))

    def ready_for(
        self, steps: Sequence[Step], ranked: bool
    ) -> tuple[Template, tuple[Step, ...], str]:
        """A template, the steps that its ranks must run themselves, and the route in words."""
        preloads = [Preload(name) for name in self._settings.preload]
        while True:
            template = self._choose(ranked)
            if self._spawn:
                return template, (*preloads, *steps), f"spawn ({self._why})"
            chain = () if template is self._forked else steps
            shared: list[Step] = [ImportTorch(), *preloads, *self._learned]
            for step in shared:
                self._load(template, step, ranked)
            hazard = next(filter(None, (self._load(template, s, ranked) for s in chain)), None)
            if template.alive:
                break
        left = tuple(step for step in (*preloads, *chain) if step.key not in template.loaded)
        if template is self._forked:
            return template, left, "fork"
        why = (self._forked_read if self._forked else None) or self._why
        route = f"fresh ({why})" if why else "fresh"
        return template, left, f"{route}, ranks import the tests ({hazard})" if hazard else route

    def close(self) -> None:
        for template in filter(None, (self._forked, *self._fresh.values())):
            template.close()
        if self._forked:
            self._why = "the first template was lost"
        self._forked = None
        self._fresh.clear()

    def _choose(self, ranked: bool) -> Template:
        if self.will_fork(ranked) and self._forked:
            return self._forked
        if ranked in self._fresh and not self._fresh[ranked].alive:
            self._fresh.pop(ranked).close()
        if ranked not in self._fresh:
            self._fresh[ranked] = Template.fresh(self._spawn)
        return self._fresh[ranked]

    def _load(self, template: Template, step: Step, ranked: bool) -> str | None:
        """Why the template does not have the step, if it does not."""
        if step.key in template.loaded or (ranked, step.key) in self._refused:
            return self._refused.get((ranked, step.key))
        if not template.alive:
            return "the template was lost"
        # torch's own modules are nearly always safe, and too slow to import twice.
        trial = not isinstance(step, ImportTorch | Learn)
        watched = ranked or template is self._forked
        request = Prepare(step, environment.current(), trial, watched, _LOAD_LIMIT)
        prepared = template.prepare(request)
        if prepared.hazard:
            self._refused[ranked, step.key] = prepared.hazard
        if prepared.spoiled:
            template.close()
            if template is self._forked:
                self._forked, self._why = None, prepared.hazard or ""
            elif isinstance(step, ImportTorch):
                self._spawn, self._why = True, f"on importing torch, {prepared.hazard}"
        return prepared.hazard
