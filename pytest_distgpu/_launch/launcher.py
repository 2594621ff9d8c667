"""Runs one job after another on fresh ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from .._core import coverage, environment, procfs
from .._core import settings as _settings
from .._core.debug import log
from .._core.environment import Layout
from .._core.messages import Release, Start, Subtest
from .._core.settings import Settings
from . import ports, seats
from .devices import claims, cores, nccl
from .local import LocalRanks
from .plan import Host, LaunchPlan, Result
from .supervisor import Supervisor
from .template.handle import Process, Template
from .template.route import Route, StartMethod
from .template.templates import Templates

_MOST_SPARES = 8
# With one of these changed, ranks cannot be reused: libraries read them once.
_READ_ONCE = ("CUDA_VISIBLE_DEVICES",)


@dataclass
class RankPool:
    """Ranks that were started together, and what they share."""

    template: Template
    processes: list[Process]
    directory: str
    port: socket.socket  # keeps MASTER_PORT from other runs
    kind: object  # jobs of the same kind can reuse them
    keep: bool = False  # for the next job
    has_group: bool = False

    def close(self) -> None:
        for process in self.processes:
            self.template.discard(process)
        self.template.sweep()
        self.port.close()
        shutil.rmtree(self.directory, ignore_errors=True)


@dataclass(frozen=True)
class StartedRanks:
    """This machine's ranks of a job that has been started."""

    ranks: LocalRanks
    pool: RankPool
    route: Route


class Launcher:
    """Runs plans, one at a time: readies a template, leases devices, starts and watches ranks."""

    def __init__(self, settings: Settings, workers: int = 1) -> None:
        """`workers` is the number of launchers that share this machine's cores."""
        self.templates = Templates(settings)
        self._settings = settings
        self._workers = workers
        self._kept: RankPool | None = None
        self._claims = claims.Claims(shares_cores=workers > 1)
        self._jobs = itertools.count()

    def run(self, plan: LaunchPlan, host: Host) -> Result:
        """Runs a job with all of its ranks on this machine."""
        with self.start(plan, Layout(0, plan.world_size), host) as started:
            result = Supervisor(started.ranks, plan, host).watch()
            records, ledger = result.run.ranks, result.run.ledger
            started.pool.has_group = any(r.finished and r.finished.has_group for r in records)
            settled = ledger is None or ledger.is_settled
            failed = any(isinstance(x, Subtest) and x.failed for _, x in result.extras)
            started.pool.keep = all(r.kept for r in records) and settled and not failed
        for record in result.run.ranks:
            self.templates.learn(record.finished.imported if record.finished else ())
        return dataclasses.replace(result, route=started.route)

    @contextlib.contextmanager
    def start(self, plan: LaunchPlan, layout: Layout, host: Host) -> Iterator[StartedRanks]:
        """Starts this machine's ranks of a job, and ends them on leaving."""
        try:
            ready = self.templates.ready_for(plan.steps, plan.policy)
        except BaseException:
            self.close()  # a template may be half way through a step
            raise
        route = dataclasses.replace(ready.route, reused=plan.reuse)
        plan = dataclasses.replace(plan, steps=ready.steps_left)
        log.debug("%s: %s, %s, start: %s", plan.name, layout, plan.placement, route)
        with self._claim(plan, layout, host) as variables:
            pool = self._pool(ready.template, plan, layout, variables)
            directory = f"{pool.directory}/{next(self._jobs)}"
            os.mkdir(directory, 0o700)
            ranks = LocalRanks(pool.template, pool.processes, layout.first_rank, directory)
            try:
                self._send_starts(pool, plan, layout, directory, variables)
                if not plan.reuse and route.method is not StartMethod.SPAWN:
                    ready.template.stock(min(plan.next_world_size, _MOST_SPARES))
                yield StartedRanks(ranks, pool, route)
            finally:
                ranks.close()
                if pool.keep:
                    self._kept = pool
                    shutil.rmtree(directory, ignore_errors=True)
                else:
                    pool.close()

    def release_gpus(self) -> None:
        """Ends the ranks that were kept on GPUs, so that others can lease those."""
        if self._claims.gpus:
            self._dismiss()
        self._claims.release_gpus()

    def close(self) -> None:
        self._dismiss()
        self._claims.release_gpus()
        self.templates.close()

    @contextlib.contextmanager
    def _claim(self, plan: LaunchPlan, layout: Layout, host: Host) -> Iterator[dict[str, str]]:
        """Takes the job's share of the machine. Kept ranks hold GPU memory, and so their lease."""
        if not plan.reuse or len(self._claims.gpus) != plan.placement.gpus:
            self.release_gpus()  # whoever waits for GPUs must hold none
        try:
            with self._claims.claim(plan, layout.ranks, host) as variables:
                yield variables
        finally:
            if not self._kept:
                self._claims.release_gpus()

    def _pool(
        self, template: Template, plan: LaunchPlan, layout: Layout, variables: dict[str, str]
    ) -> RankPool:
        read_once = [variables.get(name, os.environ.get(name)) for name in _READ_ONCE]
        variables_given = plan.policy.torchrun_variables
        # Kept ranks lack what the template has loaded since it forked them.
        kind = template, len(template.loaded), layout, plan.placement, variables_given, read_once
        if (kept := self._kept) and kept.kind == kind and plan.reuse:
            template.pump()
            alive = all(process.code is None for process in kept.processes)
            if alive and (plan.wants_group or not kept.has_group):
                self._kept, kept.keep = None, False
                return kept
        self._dismiss()
        port = ports.reserve("127.0.0.1")
        directory = tempfile.mkdtemp(dir=template.directory)
        return RankPool(template, template.take(layout.ranks), directory, port, kind)

    def _dismiss(self) -> None:
        if pool := self._kept:
            self._kept = None
            living = [process for process in pool.processes if not process.control.ended]
            for process in living:
                process.control.send(Release())
            for process in living:  # NCCL wants its communicators closed
                with contextlib.suppress(EOFError):
                    process.control.receive(5)
            pool.close()

    def _send_starts(
        self,
        pool: RankPool,
        plan: LaunchPlan,
        layout: Layout,
        directory: str,
        variables: dict[str, str],
    ) -> None:
        if layout.master_port is None:
            layout = dataclasses.replace(layout, master_port=pool.port.getsockname()[1])
        process_env = environment.current()
        env = {**process_env.env, **variables}
        if layout.nodes == 1:
            env.setdefault("GLOO_SOCKET_IFNAME", "lo" if procfs.LINUX else "lo0")
        chosen = env.get("OMP_NUM_THREADS", "")
        share = cores.threads_for_each(layout.ranks * self._workers)
        threads = max(1, int(chosen) if chosen.isdigit() else share)
        measured = coverage.options()
        for seat, process in zip(seats.assign(layout, plan.nodes), pool.processes, strict=True):
            own = nccl.variables(plan.placement, seat.rank, layout.nodes == 1, env)
            if plan.policy.torchrun_variables:
                own |= seat.torchrun_variables(plan.world_size)
            if plan.nodes:
                own |= seats.equip_node(seat.layout, plan.world_size, directory, variables)
            start = Start(
                rank=seat.rank,
                local_rank=seat.local_rank,
                node=seat.layout.node,
                must_crash=seat.rank in plan.expect_crash,
                world_size=plan.world_size,
                device=plan.placement.device,
                backend=plan.placement.backend,
                simulated_gpus=_settings.simulated_gpus,
                threads=threads,
                seed=plan.name,
                timeout=plan.timeout,
                check=plan.check,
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
