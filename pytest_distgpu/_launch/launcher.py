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
from .._core.messages import Layout, Release, Start, Subtest
from .._core.settings import Settings
from . import ports
from .devices import claims
from .local import LocalRanks
from .plan import Host, Plan, Result
from .supervisor import Supervisor
from .template.handle import Process, Template
from .template.templates import Templates

_MOST_SPARES = 8
# With one of these changed, ranks cannot be reused: libraries read them once.
_READ_ONCE = ("CUDA_VISIBLE_DEVICES",)


@dataclass
class Crew:
    """Ranks that were started together, and what they share."""

    template: Template
    processes: list[Process]
    directory: str
    port: socket.socket  # keeps MASTER_PORT from other runs
    kind: object  # jobs of the same kind can reuse them
    keep: bool = False
    has_group: bool = False

    def close(self) -> None:
        for process in self.processes:
            self.template.discard(process)
        self.template.sweep()
        self.port.close()
        shutil.rmtree(self.directory, ignore_errors=True)


class Launcher:
    def __init__(self, settings: Settings, workers: int = 1) -> None:
        """`workers` is the number of launchers that share this machine's cores."""
        self.templates = Templates(settings)
        self.route = ""  # of the last launch
        self.upcoming = 0  # the size of the next launch, if the caller knows it
        self._settings = settings
        self._workers = workers
        self._kept: Crew | None = None
        self._jobs = itertools.count()

    def run(self, plan: Plan, host: Host, result: Result) -> None:
        """`result` is filled in, so the caller has the output even if interrupted."""
        if plan.placement.gpus and self._workers > 1:  # kept ranks would sit on another's lease
            plan = dataclasses.replace(plan, reuse=False)
        with self.start(plan, Layout(0, plan.world_size), host) as (ranks, crew):
            Supervisor(ranks, plan, host, result).watch()
            records, ledger = result.run.ranks, result.run.ledger
            crew.has_group = any(r.finished and r.finished.has_group for r in records)
            settled = ledger is None or ledger.is_settled
            failed = any(isinstance(x, Subtest) and x.failed for _, x in result.extras)
            crew.keep = all(r.kept for r in records) and settled and not failed
        for record in result.run.ranks:
            self.templates.learn(record.finished.imported if record.finished else ())

    @contextlib.contextmanager
    def start(self, plan: Plan, layout: Layout, host: Host) -> Iterator[tuple[LocalRanks, Crew]]:
        """Starts this machine's ranks of a job, and ends them on leaving."""
        try:
            template, steps, self.route = self.templates.ready_for(plan.steps, plan.ranked)
        except BaseException:
            self.close()  # a template may be half way through a step
            raise
        self.route += ", ranks reused" * plan.reuse
        plan = dataclasses.replace(plan, steps=steps)
        with claims.claim(plan, layout.ranks, self._workers > 1, host) as variables:
            crew = self._crew(template, plan, layout, variables)
            directory = f"{crew.directory}/{next(self._jobs)}"
            os.mkdir(directory, 0o700)
            ranks = LocalRanks(crew.template, crew.processes, layout.first_rank, directory)
            try:
                self._send_starts(crew, plan, layout, directory, variables)
                if not plan.reuse and not self.route.startswith("spawn"):
                    template.stock(min(self.upcoming, _MOST_SPARES))
                yield ranks, crew
            finally:
                ranks.close()
                if crew.keep:
                    self._kept = crew
                    shutil.rmtree(directory, ignore_errors=True)
                else:
                    crew.close()

    def close(self) -> None:
        self._dismiss()
        self.templates.close()

    def _crew(
        self, template: Template, plan: Plan, layout: Layout, variables: dict[str, str]
    ) -> Crew:
        read_once = [variables.get(name, os.environ.get(name)) for name in _READ_ONCE]
        # Kept ranks lack what the template has loaded since it forked them.
        kind = template, len(template.loaded), layout, plan.placement, plan.ranked, read_once
        if (kept := self._kept) and kept.kind == kind and plan.reuse:
            template.pump()
            alive = all(process.code is None for process in kept.processes)
            if alive and (plan.wants_group or not kept.has_group):
                self._kept, kept.keep = None, False
                return kept
        self._dismiss()
        port = ports.reserve("127.0.0.1")
        directory = tempfile.mkdtemp(dir=template.directory)
        return Crew(template, template.take(layout.ranks), directory, port, kind)

    def _dismiss(self) -> None:
        if crew := self._kept:
            self._kept = None
            living = [process for process in crew.processes if not process.control.ended]
            for process in living:
                process.control.send(Release())
            for process in living:  # NCCL wants its communicators closed
                with contextlib.suppress(EOFError):
                    process.control.receive(5)
            crew.close()

    def _send_starts(
        self, crew: Crew, plan: Plan, layout: Layout, directory: str, variables: dict[str, str]
    ) -> None:
        if layout.master_port is None:
            layout = dataclasses.replace(layout, master_port=crew.port.getsockname()[1])
        surroundings = environment.current()
        env = {**surroundings.env, **variables}
        if layout.nodes == 1:
            env.setdefault("GLOO_SOCKET_IFNAME", "lo" if procfs.LINUX else "lo0")
        chosen = env.get("OMP_NUM_THREADS", "")
        share = procfs.cores() // (layout.ranks * self._workers)
        threads = max(1, int(chosen) if chosen.isdigit() else share)
        measured = coverage.options()
        for local_rank, process in enumerate(crew.processes):
            own = environment.torchrun_variables(local_rank, plan.world_size, layout)
            start = Start(
                rank=layout.first_rank + local_rank,
                local_rank=local_rank,
                world_size=plan.world_size,
                device=plan.placement.device,
                backend=plan.placement.backend,
                threads=threads,
                seed=plan.name,
                timeout=plan.timeout,
                check=plan.check,
                jitter=self._settings.jitter,
                reuse=plan.reuse,
                directory=directory,
                store=layout.store,
                surroundings=dataclasses.replace(
                    surroundings, env={**env, **own} if plan.ranked else env
                ),
                coverage=measured,
                steps=plan.steps,
                job=plan.job,
            )
            process.control.send(start)
