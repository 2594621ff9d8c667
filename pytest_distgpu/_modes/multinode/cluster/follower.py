"""A follower's side: starts its share of a job, and stands between those ranks and the leader."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...._core.channel import readable
from ...._core.messages import Note, Terminal, WantFixture, WantTerminal
from ...._launch.local import LocalRanks
from ...._launch.plan import Host, LaunchPlan
from . import agreement, network
from .link import Link
from .messages import (
    Advance,
    Assign,
    EndJob,
    Go,
    Goodbye,
    Machine,
    NodeHello,
    Ready,
    Relayed,
    Running,
    Welcome,
)
from .torchrun import Place

if TYPE_CHECKING:
    from ...._launch.launcher import Launcher

# Seconds.
_TICK = 0.1  # the collective log is a file, which wakes nobody
_GRACE = 2.0  # to notice by itself that the leader is gone


class Follower:
    """A node other than 0: receives orders over its link, and runs its share of each job."""

    def __init__(self, place: Place) -> None:
        self.link = Link(place, 0)
        self.machines: tuple[Machine, ...] = ()
        self._interface: str | None = None
        self._last_test: str | None = None

    @property
    def leader(self) -> str:
        return agreement.name(0, self.machines[0] if self.machines else None)

    def orders(self, own: NodeHello) -> Iterator[Assign | Advance]:
        """Until the leader leaves or is lost."""
        self._interface = network.gloo_interface(own.machine.address)
        self.link.send(own)
        while (message := self._next()) is not None:
            if isinstance(message, Welcome):
                self.machines = message.machines
            elif isinstance(message, Assign | Advance):  # the rest is for a job that we declined
                self._last_test = message.test if isinstance(message, Assign) else self._last_test
                yield message

    def run(self, plan: LaunchPlan, launcher: Launcher, host: Host) -> None:
        """Runs this node's ranks of the assigned test, until the leader ends the job."""
        launcher.warm_up(plan)
        with contextlib.ExitStack() as stack:
            self.link.send(Ready(stack.enter_context(network.reserved_port())))
            if not isinstance(go := self._next(), Go):
                return
            plan = dataclasses.replace(plan, placement=go.placement, timeout=go.timeout)
            with network.gloo_on(self._interface if go.layout.nodes > 1 else None):
                started = stack.enter_context(launcher.start(plan, go.layout, _Notes(self.link)))
            self.link.send(Running())
            while self._pass_down(started.ranks):
                self._pass_up(started.ranks, host)

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Sends us SIGTERM if the leader goes while a fixture or a lease keeps us from seeing."""
        done = threading.Event()
        main = threading.get_ident()

        def watch() -> None:
            while not done.wait(_TICK):
                if self.link.is_over and not done.wait(_GRACE):
                    signal.pthread_kill(main, signal.SIGTERM)
                    return

        thread = threading.Thread(target=watch, name="distgpu-watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def farewell(self) -> Goodbye | None:
        """The leader's goodbye, or one in its place if it is lost. None while it is there."""
        if not self.link.is_over:
            return None
        while not self.link.ended:
            self.link.receive()
        last = f". The last test here was {self._last_test}" if self._last_test else ""
        return self.link.goodbye or Goodbye(1, f"{self.leader} was lost: {self.link.ended}{last}")

    def close(self, goodbye: Goodbye) -> None:
        self.link.leave(goodbye)
        self.link.close()

    def _next(self) -> object:
        while (message := self.link.receive()) is None and not self.link.ended:
            readable([self.link.fileno()], 60)
        return message

    def _pass_down(self, ranks: LocalRanks) -> bool:
        """Whether the job goes on."""
        while (message := self.link.receive()) is not None:
            if isinstance(message, EndJob):
                return False
            if isinstance(message, Relayed):
                ranks.send(message.rank, message.message)
        return not self.link.ended

    def _pass_up(self, ranks: LocalRanks, host: Host) -> None:
        if self.link.is_congested:  # the ranks block on their pipes, as for a slow local reader
            readable([self.link.fileno()], _TICK)
            return
        for rank, message in ranks.poll(_TICK, [self.link.fileno()]):
            # Neither a pickled value nor a terminal can cross the network.
            if isinstance(message, WantFixture):
                ranks.send(rank, host.fixture(message))
            elif isinstance(message, WantTerminal):
                ranks.send(rank, Terminal(False))
            else:
                self.link.send(Relayed(rank, message))  # type: ignore[arg-type]


class _Notes(Host):
    """Shows on the leader's terminal that this node waits for its GPUs."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def note(self, rank: int | None, note: Note) -> None:
        self._link.send(note)
