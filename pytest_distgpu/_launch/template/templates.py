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
from ..._core.environment import RANK_VARIABLES
from ..._core.messages import RankReadRule, Step
from ..._core.policy import Policy
from ..._core.settings import Settings
from ..._rank.steps import ImportTorch, Preload
from ..devices import hardware
from ..plan import LaunchPlan
from . import hazards
from .branches import MOST_BRANCHES, Branch, Branches, Kind, Wish
from .handle import Template
from .learning import Learned
from .loader import Loader
from .route import Route, StartMethod

_HASH_SEEDS = range(1, 2**32)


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
    steps: tuple[Step, ...]  # each rank runs those that its template has not
    route: Route


class Templates:
    """Chooses each rank's template, starts it if need be, and has it load the job's steps."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._spawn = settings.start == "spawn" or (
            settings.start == "auto" and sys.platform != "linux"
        )
        self._why = f"--distgpu-start={settings.start}" if settings.start != "auto" else ""
        self._why = self._why or ("fork is not safe on this system" if self._spawn else "")
        if settings.jitter is not None:
            self._why = self._why or "--distgpu-jitter gives each rank its own hash seed"
        given = os.environ.get("PYTHONHASHSEED", "")
        # One for the run: ranks must agree on the order of sets, as forks of one process do.
        self._hash_seed = int(given) if given.isdigit() else random.Random().choice(_HASH_SEEDS)
        self._preloads = tuple(map(Preload, settings.preload))
        self._forked: Template | None = None
        self._forked_read: str | None = None
        # By whether its ranks get torchrun's variables, and whether they import the tests.
        self._fresh: dict[tuple[bool, bool], Template] = {}
        self._branches = Branches(self._start_branch)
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

    def learn(self, plan: LaunchPlan, modules: Collection[str]) -> None:
        """Has templates import, from now on, these modules that the plan's ranks imported."""
        self._learned.add(modules, plan.libraries.origin)

    def warm_up(self, plan: LaunchPlan) -> Template | None:
        """Loads what all of a job's ranks share. Returns their root template, if they have one."""
        self._learned.add_torch(step.module for step in plan.libraries.steps)
        if self._settings.jitter is not None and not self._spawn:
            return None
        while True:
            root = self._choose_root(plan.policy)
            if self._spawn or self._load_root(root, plan):
                return root

    def ready_for(self, plan: LaunchPlan, ranks: Mapping[int, Mapping[str, str]]) -> ReadyTemplates:
        """`ranks` are those of this machine, each with its torchrun variables."""
        root = self.warm_up(plan)
        forked = root is not None and root is self._forked
        chain = self._chain(root, plan)
        needed = (*self._preloads, *(() if forked else plan.steps))
        seeds = [self._hash_seed_of(rank) for rank in ranks]
        if root and self._spawn:
            spawned = tuple(Source(root, seed) for seed in seeds)
            return ReadyTemplates(spawned, needed, Route(StartMethod.SPAWN, self._why))
        rule, varying = self._rule_for_branches(root, plan, chain)
        env = environment.current().env
        # A job that is not given torchrun's variables may well set them before it imports.
        variables = plan.libraries.variables
        unread = variables - RANK_VARIABLES if rule == "keep" else variables | RANK_VARIABLES
        wishes = [
            Wish(
                Kind(root, rule != "ignore", plan.libraries.own, None if root else seed),
                env if rule == "ignore" else {**env, **given},
                unread,
            )
            for seed, given in zip(seeds, ranks.values(), strict=True)
        ]
        branches = self._ready_branches(plan, chain, wishes, rule, varying)
        last_resort = root or next(filter(None, branches)).template
        sources = tuple(
            Source(branch.template) if branch else Source(last_resort, None if root else seed)
            for branch, seed in zip(branches, seeds, strict=True)
        )
        route = self._route(forked, sources, (*self._preloads, *chain), rule)
        if why := plan.policy.ranks_import_tests:
            route = dataclasses.replace(route, import_hazard=why)
        return ReadyTemplates(sources, needed, route)

    def close(self) -> None:
        self._branches.close()
        for template in filter(None, (self._forked, *self._fresh.values())):
            template.close()
        if self._forked:
            self._why = "the first template was lost"
        self._forked = None
        self._fresh.clear()

    def _hash_seed_of(self, rank: int) -> int:
        if self._settings.jitter is None:
            return self._hash_seed
        return _HASH_SEEDS[random.Random(str(self._settings.jitter)).randrange(2**31) + rank]

    def _choose_root(self, policy: Policy) -> Template:
        if self.will_fork(policy) and self._forked:
            return self._forked
        kind = policy.torchrun_variables, bool(policy.ranks_import_tests)
        if kind in self._fresh and not self._fresh[kind].alive:
            self._fresh.pop(kind).close()
        if kind not in self._fresh:
            self._fresh[kind] = Template.fresh(self._hash_seed)
        return self._fresh[kind]

    def _chain(self, root: Template | None, plan: LaunchPlan) -> Sequence[Step]:
        """The plan's steps that a template is to run."""
        inherited = root is not None and root is self._forked
        return () if inherited or plan.policy.ranks_import_tests else plan.steps

    def _root_rule(self, root: Template | None, policy: Policy) -> RankReadRule:
        shared = root is not None and root is self._forked  # by jobs with and without variables
        return "refuse" if policy.torchrun_variables or shared else "ignore"

    def _load_root(self, root: Template, plan: LaunchPlan) -> bool:
        """Returns False if a step spoiled it, or there is more to load."""
        rule, common = self._root_rule(root, plan.policy), len(self._learned.common)
        chain = self._chain(root, plan)
        for step in self._steps(chain, rule):
            # torch's own modules are nearly always safe, and too slow to import twice.
            trial = step in self._preloads or step in chain
            prepared = self._loader.load_root(root, step, rule, trial)
            if prepared and prepared.hazard:
                if prepared.hazard.variable:  # what came before that read is the same for all
                    self._learned.add_common(prepared.installed)
                if prepared.spoiled and root is self._forked:
                    self._forked, self._why = None, prepared.hazard.text
                elif prepared.spoiled and isinstance(step, ImportTorch):
                    self._spawn, self._why = True, f"on importing torch, {prepared.hazard.text}"
                return False
        return root.alive and common == len(self._learned.common)

    def _steps(self, chain: Sequence[Step], rule: RankReadRule) -> list[Step]:
        """What a template is to load for a job, less what it has proved unable to."""
        torch = hardware.current.import_step()
        first: list[Step] = [torch, *self._preloads, *self._learned.common]
        steps = [step for step in first if not self._loader.refusal(step, rule)]
        for step in chain:
            if self._loader.refusal(step, rule):
                break  # each needs those before it
            steps.append(step)
        return steps

    def _rule_for_branches(
        self, root: Template | None, plan: LaunchPlan, chain: Sequence[Step]
    ) -> tuple[RankReadRule, set[str]]:
        """What reading the rank means for this job, and the variables that it is known to read."""
        if not plan.policy.torchrun_variables:
            return "ignore", set()
        rule = self._root_rule(root, plan.policy)
        refusals = [self._loader.refusal(step, rule) for step in (*self._preloads, *chain)]
        varying = {hazard.variable for hazard in refusals if hazard and hazard.variable}
        # Ranks that can share one import of their test file, with its random port, must do so.
        return "refuse" if root and chain and not any(refusals) else "keep", varying

    def _ready_branches(
        self,
        plan: LaunchPlan,
        chain: Sequence[Step],
        wishes: Sequence[Wish],
        rule: RankReadRule,
        varying: Collection[str],
    ) -> list[Branch | None]:
        """Each rank's branch, with all loaded, or None for a rank that gets none."""
        root = wishes[0].kind.root
        while True:
            present = root.modules if root else set()
            learned = self._learned.libraries(plan.libraries.origin, present)
            optional = self._loader.fitting(
                [step for step in plan.libraries.steps if step.module not in present],
                learned if plan.libraries.complete else (),
                wishes[0],
                rule,
            )
            steps = [*self._steps(chain, rule), *optional]
            keys = {step.key for step in steps}
            if root and keys <= root.loaded:
                return [None] * len(wishes)
            branches = self._branches.assign(wishes, keys, varying)
            pairs = [(b, wish) for b, wish in zip(branches, wishes, strict=True) if b]
            if not any(self._loader.load_branches(pairs, s, rule, s in optional) for s in steps):
                return branches

    def _start_branch(self, kind: Kind) -> Template:
        return kind.root.copy() if kind.root else Template.fresh(kind.hash_seed or 0)

    def _route(
        self, forked: bool, sources: Sequence[Source], needed: Sequence[Step], rule: RankReadRule
    ) -> Route:
        route = Route(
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
        return Route(route.method, reason, import_hazard="see below", advice=(advice,))
