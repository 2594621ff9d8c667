"""Keeps the templates of a run: which route each takes, and what each has loaded."""

from __future__ import annotations

import dataclasses
import os
import random
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from ..._core import environment
from ..._core.debug import log
from ..._core.messages import Imported, LoadStep, RankReadRule
from ..._core.policy import Policy
from ..._core.settings import Settings
from ..._rank.steps import ImportTorch, Preload
from ..devices import hardware
from ..plan import LaunchPlan
from . import hazards
from .branches import MOST_BRANCHES, TemplateCache, TemplateKind, Wish
from .handle import Template
from .learning import Learned
from .loader import Loader
from .route import StartMethod, StartRoute

_HASH_SEEDS = range(1, 2**32)
_MOST_ROOTS = 3  # that hold no tests, and differ in a variable which torch reads


@dataclass(frozen=True)
class Source:
    """Where one rank comes from."""

    template: Template
    hash_seed: int | None = None  # with one, the fork becomes a new interpreter

    @property
    def spawns(self) -> bool:
        return self.hash_seed is not None


@dataclass(frozen=True)
class ReadyTemplates:
    """Templates that have loaded what they safely can for one job."""

    sources: tuple[Source, ...]  # one for each of this machine's ranks
    steps: tuple[LoadStep, ...]  # each rank runs those that its template has not
    route: StartRoute


class Templates:
    """Chooses each rank's template, starts it if need be, and has it load the job's steps."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._spawn = settings.start == "spawn" or (
            settings.start == "auto" and sys.platform != "linux"
        )
        self._why = ""  # the reason why ranks are no forks of this process
        if settings.start != "auto":
            self._why = f"--distgpu-start={settings.start}"
        elif self._spawn:
            self._why = "fork is not safe on this system"
        elif settings.jitter is not None:
            self._why = "--distgpu-jitter gives each rank its own hash seed"
        given = os.environ.get("PYTHONHASHSEED", "")
        # One for the run: ranks must agree on the order of sets, as forks of one process do.
        self._hash_seed = int(given) if given.isdigit() else random.Random().choice(_HASH_SEEDS)
        self._preloads = tuple(map(Preload, settings.preload))
        self._forked: Template | None = None
        self._forked_read: str | None = None
        # New interpreters, by whether they import tests. Jobs that have none must meet none: a
        # script's `import utils` would find the module of that name that a test has imported.
        self._roots = {True: TemplateCache(2), False: TemplateCache(_MOST_ROOTS)}
        self._branches = {True: TemplateCache(MOST_BRANCHES), False: TemplateCache(MOST_BRANCHES)}
        self._loader = Loader()
        self._learned = Learned()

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
            try:
                self._forked, self._forked_read = Template.forked(adopt), rank_read
            except OSError as error:  # if it lasts, each test will report it
                self._why = f"pytest could not be forked: {error}"

    def rule_out_fork(self, why: str) -> None:
        if self._forked:
            self._forked.close()
        self._forked, self._why = None, self._why or why

    def will_fork(self, policy: Policy) -> bool:
        """Whether the next ranks are forks of this process."""
        if self._forked and not self._forked.alive:
            self.rule_out_fork(self._forked.with_cause("the first template was lost"))
        unfit = policy.ranks_import_tests or (policy.torchrun_variables and self._forked_read)
        return self._forked is not None and not unfit

    def learn(self, imported: Sequence[Imported]) -> None:
        """Takes note of what the ranks of one job had to import."""
        self._learned.add(dict.fromkeys(name for one in imported for name in one.torch_modules))
        self._learned.add_slow({name for one in imported for name in one.slow})

    def warm_up(self, plan: LaunchPlan) -> Template | None:
        """Loads what all of a job's ranks share. Returns their root template, if they have one."""
        self._learned.add(step.module for step in plan.libraries)
        if self._settings.jitter is not None and not self._spawn:
            return None
        while True:
            root = self._choose_root(plan)
            if self._spawn or self._load_root(root, plan):
                return root

    def ready_for(self, plan: LaunchPlan, ranks: Mapping[int, Mapping[str, str]]) -> ReadyTemplates:
        """Gives each rank its template. `ranks` are this machine's, with torchrun's variables."""
        root = self.warm_up(plan)
        forked = root is not None and root is self._forked
        chain = self._chain(root, plan)
        needed = self._preloads if forked else (*self._preloads, *plan.steps)
        seeds = [self._hash_seed_of(rank) for rank in ranks]
        if root and self._spawn:
            spawned = tuple(Source(root, seed) for seed in seeds)
            return ReadyTemplates(spawned, needed, StartRoute(StartMethod.SPAWN, self._why))
        rule, varying = self._rule_for_branches(root, plan, chain)
        present = root.modules if root else set()
        libraries = [s for s in plan.libraries if s.module not in present and not s.is_torch]
        branches: list[Template | None] = [None] * len(ranks)
        if not root or any(s.key not in root.loaded for s in self._steps(chain, libraries, rule)):
            packages, env = frozenset(step.file for step in libraries), environment.current().env
            wishes = [
                Wish(
                    TemplateKind(
                        root, 0 if root else seed, rule != "ignore", _has_tests(plan), packages
                    ),
                    env if rule == "ignore" else {**env, **given},
                )
                for seed, given in zip(seeds, ranks.values(), strict=True)
            ]
            branches = self._ready_branches(wishes, chain, libraries, rule, varying)
        last_resort = root or next(filter(None, branches))
        sources = tuple(
            Source(branch) if branch else Source(last_resort, None if root else seed)
            for branch, seed in zip(branches, seeds, strict=True)
        )
        route = self._route(forked, sources, (*self._preloads, *chain), rule)
        if why := plan.policy.ranks_import_tests:
            route = dataclasses.replace(route, import_hazard=why)
        return ReadyTemplates(sources, needed, route)

    def close(self) -> None:
        for cache in (*self._branches.values(), *self._roots.values()):
            cache.close()
        if self._forked:
            self.rule_out_fork("the first template was lost")

    def _hash_seed_of(self, rank: int) -> int:
        if self._settings.jitter is None:
            return self._hash_seed
        return _HASH_SEEDS[random.Random(str(self._settings.jitter)).randrange(2**31) + rank]

    def _choose_root(self, plan: LaunchPlan) -> Template:
        has_tests = _has_tests(plan)
        if has_tests and self.will_fork(plan.policy) and self._forked:
            return self._forked
        kind = TemplateKind(None, self._hash_seed, plan.policy.torchrun_variables, has_tests)
        (root,) = self._roots[has_tests].assign([Wish(kind, os.environ)])
        assert root is not None
        return root

    def _chain(self, root: Template | None, plan: LaunchPlan) -> Sequence[LoadStep]:
        """The plan's steps that a template is to run."""
        inherited = root is not None and root is self._forked
        return () if inherited or plan.policy.ranks_import_tests else plan.steps

    def _root_rule(self, root: Template | None, policy: Policy) -> RankReadRule:
        shared = root is not None and root is self._forked  # by jobs with and without variables
        return "refuse" if policy.torchrun_variables or shared else "ignore"

    def _load_root(self, root: Template, plan: LaunchPlan) -> bool:
        """Returns False if a step met a hazard, after which the root must be chosen again."""
        rule, chain = self._root_rule(root, plan.policy), self._chain(root, plan)
        for step in self._steps(chain, (), rule):
            # torch's own modules are nearly always safe, and too slow to import twice.
            trial = step in self._preloads or step in chain
            prepared = self._loader.load_root(root, step, rule, trial, _has_tests(plan))
            if prepared and prepared.hazard:
                if prepared.spoiled and root is self._forked:
                    self._forked, self._why = None, prepared.hazard.text
                elif prepared.spoiled and isinstance(step, ImportTorch):
                    self._spawn, self._why = True, f"on importing torch, {prepared.hazard.text}"
                return False
        return root.alive

    def _steps(
        self, chain: Sequence[LoadStep], libraries: Sequence[LoadStep], rule: RankReadRule
    ) -> list[LoadStep]:
        """What a template is to load for a job, less what it has proved unable to."""
        first: list[LoadStep] = [
            hardware.current.import_step(),
            *self._preloads,
            *self._learned.steps,
        ]
        steps = [step for step in first if not self._loader.refusal(step, rule)]
        for step in (*chain, *libraries):
            if self._loader.refusal(step, rule):
                break  # each needs those before it
            steps.append(step)
        return steps

    def _rule_for_branches(
        self, root: Template | None, plan: LaunchPlan, chain: Sequence[LoadStep]
    ) -> tuple[RankReadRule, set[str]]:
        """What reading the rank means for this job, and the variables that it is known to read."""
        if not plan.policy.torchrun_variables:
            return "ignore", set()
        rule = self._root_rule(root, plan.policy)
        refusals = [self._loader.refusal(step, rule) for step in (*self._preloads, *chain)]
        varying = {hazard.variable for hazard in refusals if hazard and hazard.variable}
        # Ranks that can share one import of their test file, with its random port, must do so.
        if root and chain and not any(refusals):
            return "refuse", varying
        return "keep", varying

    def _ready_branches(
        self,
        wishes: Sequence[Wish],
        chain: Sequence[LoadStep],
        libraries: Sequence[LoadStep],
        rule: RankReadRule,
        varying: Collection[str],
    ) -> list[Template | None]:
        """Each rank's branch, with all loaded, or None for a rank that gets none."""
        kind = wishes[0].kind
        while True:
            steps = self._steps(chain, libraries, rule)
            keys = {step.key for step in steps}
            if kind.root and keys <= kind.root.loaded:
                return [None] * len(wishes)
            branches = self._branches[kind.has_tests].assign(wishes, keys, varying)
            pairs = [(b, wish) for b, wish in zip(branches, wishes, strict=True) if b]
            if not any(self._loader.load_branches(pairs, step, rule) for step in steps):
                return branches

    def _route(
        self,
        forked: bool,
        sources: Sequence[Source],
        needed: Sequence[LoadStep],
        rule: RankReadRule,
    ) -> StartRoute:
        route = StartRoute(
            StartMethod.FORK if forked else StartMethod.FRESH,
            "" if forked else (self._forked_read if self._forked else None) or self._why,
            per_rank=len(set(sources)) > 1,
        )
        left = [s for s in needed if any(s.key not in one.template.loaded for one in sources)]
        if not left and not any(source.spawns for source in sources):
            return route
        hazard = next(filter(None, (self._loader.refusal(step, rule) for step in left)), None)
        if hazard is None:
            why = f"beyond the {MOST_BRANCHES} that get a template"
            return dataclasses.replace(route, import_hazard=why)
        if not hazard.opener:
            return dataclasses.replace(route, import_hazard=hazard.text)
        advice = (
            f"{hazard.opener} opens a process group on import, so each rank of {{}} imported it "
            "again; to start them in milliseconds, open the group in a fixture or a function"
        )
        reason = "" if forked else hazard.text
        return StartRoute(route.method, reason, import_hazard="see below", advice=(advice,))


def _has_tests(plan: LaunchPlan) -> bool:
    """Whether the job's template is one that imports test files."""
    return bool(plan.steps) and not plan.policy.ranks_import_tests
