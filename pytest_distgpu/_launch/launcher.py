"""Runs one job after another on fresh ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .._core import coverage, environment, limits, procfs
from .._core.debug import log
from .._core.environment import NodeLayout, ProcessEnv
from .._core.messages import Start, Subtest
from .._core.settings import Settings
from . import seats
from .devices import claims, cores, hardware, nccl
from .local import LocalRanks
from .plan import Host, LaunchPlan, Result
from .pools import Pools, RankPool
from .supervisor import Supervisor
from .template.route import StartRoute
from .template.templates import ReadyTemplates, Templates

# With one of these changed, ranks cannot be reused: libraries read them once.
_READ_ONCE = ("CUDA_VISIBLE_DEVICES",)


@dataclass(frozen=True)
class StartedRanks:
    """This machine's ranks of a job that has been started."""

    ranks: LocalRanks
    pool: RankPool
    route: StartRoute


class Launcher:
    """Runs plans, one at a time: readies a template, leases devices, starts and watches ranks."""

    def __init__(self, settings: Settings, workers: int = 1) -> None:
        """`workers` is the number of pytest processes that share this machine's cores."""
        self.templates = Templates(settings)
        self._settings = settings
        self._workers = workers
        self._pools = Pools()
        self._owner = ""  # for whom the last job's ranks were to be kept
        self._last_ready: ReadyTemplates | None = None
        self._claims = claims.Claims(shares_cores=workers > 1)
        self._jobs = itertools.count()
        self._busy = False

    @property
    def is_free(self) -> bool:
        """Whether a job can start now, without ending ranks whose state a later test needs."""
        return not self._busy and not (self._owner and self._pools.kept)

    def run(self, plan: LaunchPlan, host: Host) -> Result:
        """Runs a job with all of its ranks on this machine."""
        with self.start(plan, NodeLayout(0, plan.world_size), host) as started:
            result = Supervisor(started.ranks, plan, host).watch()
            records, ledger = result.run.ranks, result.run.ledger
            started.pool.has_group = any(r.finished and r.finished.has_group for r in records)
            settled = ledger is None or ledger.is_settled
            failed = any(isinstance(x, Subtest) and x.failed for _, x in result.extras)
            started.pool.keep = all(r.kept for r in records) and settled and not failed
        result.summary_lines += started.route.advice
        return dataclasses.replace(result, route=started.route)

    @contextlib.contextmanager
    def start(self, plan: LaunchPlan, layout: NodeLayout, host: Host) -> Iterator[StartedRanks]:
        """Starts this machine's ranks of a job, and ends them on leaving."""
        self._busy = True
        try:
            yield from self._start(plan, layout, host)
        except OSError as error:
            if refusal := limits.refusal(error):
                raise refusal from None
            raise
        finally:
            self._busy = False

    def _start(self, plan: LaunchPlan, layout: NodeLayout, host: Host) -> Iterator[StartedRanks]:
        owner = plan.policy.keep_ranks_for
        # Loading more would outdate the kept ranks, and these must go on.
        goes_on = owner and owner == self._owner and self._pools.kept and self._pools.kept.alive
        ready = self._last_ready if goes_on and self._last_ready else self._ready(plan, layout)
        self._owner, self._last_ready = owner, ready
        route = dataclasses.replace(ready.route, reused=plan.reuse)
        plan = dataclasses.replace(plan, steps=ready.steps)
        log.debug("%s: %s, %s, start: %s", plan.name, layout, plan.placement, route)
        with self._claim(plan, layout, host) as variables:
            read_once = [variables.get(name, os.environ.get(name)) for name in _READ_ONCE]
            kind = layout, plan.placement, plan.policy.torchrun_variables, read_once, owner
            wants_group = plan.wants_group if plan.reuse else _can_connect_early(plan, layout)
            pool = self._pools.take(ready.sources, kind, plan.reuse, wants_group)
            with contextlib.ExitStack() as stack:
                stack.callback(self._pools.give_back, pool)
                number = next(self._jobs)
                directory = f"{pool.directory}/{number}"
                os.mkdir(directory, 0o700)
                stack.callback(shutil.rmtree, directory, ignore_errors=True)
                # Short, since programs put sockets in TMPDIR, and their paths hold 107 bytes.
                short = ready.sources[0].template.short_directory
                disks = [f"{short}/{number}.{node}" for node in range(len(plan.nodes))]
                for disk in disks:
                    stack.callback(shutil.rmtree, disk, ignore_errors=True)
                ranks = LocalRanks(pool.processes, layout.first_rank, directory)
                stack.callback(ranks.close)
                self._send_starts(pool, plan, layout, directory, disks, variables)
                if not plan.reuse:
                    self._stock(ready, plan, layout)
                yield StartedRanks(ranks, pool, route)
        self.templates.learn(ranks.imported)

    def warm_up(self, plan: LaunchPlan) -> None:
        """Has a template load what the plan's ranks share, ahead of `start`."""
        self.templates.warm_up(plan)

    def rule_out_fork(self, why: str) -> None:
        """From now on, no rank is a fork of this process. `why` goes into the summary."""
        self.templates.rule_out_fork(why)

    def release_gpus(self) -> None:
        """Ends the ranks that were kept on GPUs, so that others can lease those."""
        if self._claims.gpus:
            self._pools.dismiss()
        self._claims.release_gpus()

    def end_kept_ranks(self) -> None:
        self._pools.dismiss()
        self._claims.release_gpus()

    def close(self) -> None:
        self._pools.close()
        self._claims.release_gpus()
        self.templates.close()

    @contextlib.contextmanager
    def _claim(self, plan: LaunchPlan, layout: NodeLayout, host: Host) -> Iterator[dict[str, str]]:
        """Takes the job's share of the machine. Kept ranks hold GPU memory, and so their lease."""
        if not plan.reuse or len(self._claims.gpus) != plan.placement.gpus:
            self.release_gpus()  # whoever waits for GPUs must hold none
        try:
            with self._claims.claim(plan, layout.ranks, host) as variables:
                yield variables
        finally:
            if not self._pools.kept:
                self._claims.release_gpus()

    def _ready(self, plan: LaunchPlan, layout: NodeLayout) -> ReadyTemplates:
        places = seats.assign(dataclasses.replace(layout, master_port=0), plan.nodes)
        ranks = {seat.rank: seat.torchrun_variables(plan.world_size) for seat in places}
        try:
            return self.templates.ready_for(plan, ranks)
        except BaseException:
            self.close()  # a template may be half way through a step
            raise

    def _stock(self, ready: ReadyTemplates, plan: LaunchPlan, layout: NodeLayout) -> None:
        """Has the next job's ranks forked now, and connected too if this job's would have been."""
        for pool in self._pools.stock(ready.sources, plan.next_world_size):
            if _can_connect_early(plan, layout):
                pool.connect(_process_env(layout, {}), plan.timeout)

    def _send_starts(
        self,
        pool: RankPool,
        plan: LaunchPlan,
        layout: NodeLayout,
        directory: str,
        disks: Sequence[str],
        variables: dict[str, str],
    ) -> None:
        if layout.master_port is None:
            layout = dataclasses.replace(layout, master_port=pool.port.getsockname()[1])
        process_env = _process_env(layout, variables)
        env = process_env.env
        chosen = env.get("OMP_NUM_THREADS", "")
        share = cores.threads_for_each(layout.ranks * self._workers)
        threads = max(1, int(chosen) if chosen.isdigit() else share)
        measured = coverage.options()
        for seat, process in zip(seats.assign(layout, plan.nodes), pool.processes, strict=True):
            own = nccl.variables(plan.placement, seat.rank, layout.nodes == 1, env)
            if plan.policy.torchrun_variables:
                own |= seat.torchrun_variables(plan.world_size)
            if plan.nodes:
                disk = disks[seat.layout.node]
                own |= seats.equip_node(seat.layout, plan.world_size, disk, variables)
            start = Start(
                rank=seat.rank,
                local_rank=seat.local_rank,
                node=seat.layout.node,
                must_crash=seat.rank in plan.expect_crash,
                world_size=plan.world_size,
                device=plan.placement.device,
                backend=plan.placement.backend,
                import_torch=hardware.current.import_step(),
                before_job=plan.before_job,
                threads=threads,
                seed=plan.name,
                timeout=plan.timeout,
                check=plan.check,
                strict=plan.strict,
                stands_for_nccl=plan.placement.stands_for_nccl,
                allow_races_in=self._settings.allow_races_in,
                jitter=self._settings.jitter,
                reuse=plan.reuse,
                directory=directory,
                store=layout.store,
                process_env=dataclasses.replace(process_env, env={**env, **own}),
                coverage=measured,
                steps=plan.steps,
                job=plan.job,
            )
            process.control.send(start)


def _process_env(layout: NodeLayout, variables: dict[str, str]) -> ProcessEnv:
    process_env = environment.current()
    process_env.env.update(variables)
    if layout.nodes == 1:
        process_env.env.setdefault("GLOO_SOCKET_IFNAME", "lo" if procfs.LINUX else "lo0")
    return process_env


def _can_connect_early(plan: LaunchPlan, layout: NodeLayout) -> bool:
    return plan.wants_group and plan.placement.backend == "gloo" and layout.store is None
