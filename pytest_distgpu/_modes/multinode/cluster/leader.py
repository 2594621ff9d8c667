"""Node 0's side: gathers the followers, and supervises a job's ranks wherever they run."""

from __future__ import annotations

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from ...._core.channel import readable
from ...._core.environment import NodeLayout, StoreAddress
from ...._core.messages import Event, Exited, Note
from ...._launch.local import LocalRanks
from ...._launch.plan import Host, LaunchPlan, Result
from ...._launch.supervisor import Supervisor
from . import agreement, network, shares
from .link import Link, open_store
from .messages import (
    Advance,
    Assign,
    Declined,
    EndJob,
    Go,
    Goodbye,
    Machine,
    NodeHello,
    Ready,
    Relayed,
    Running,
    TornDown,
    Welcome,
)
from .shares import Share
from .torchrun import Place

if TYPE_CHECKING:
    from ...._launch.launcher import Launcher

T = TypeVar("T")
_TELL_AFTER = 10.0  # seconds of waiting for a node to collect


class NodeLost(Exception):
    """The message names the node, and says how it went."""


class NodeDeclined(Exception):
    def __init__(self, node: str, declined: Declined) -> None:
        super().__init__(f"{node}: {declined.text}")
        self.kind = declined.kind


class _Peer:
    def __init__(self, place: Place, node: int) -> None:
        self.node = node
        self.link = Link(place, node)
        self.machine: Machine | None = None
        self.has_fixtures = False
        self.owes = 0  # TornDown messages

    @property
    def name(self) -> str:
        return agreement.name(self.node, self.machine)

    @property
    def loss(self) -> str:
        """Once the link has ended."""
        why = self.link.ended
        if goodbye := self.link.goodbye:
            why = goodbye.reason or f"its pytest ended with status {goodbye.status}; see its output"
        return f"{self.name} was lost: {why}"

    def receive(self) -> object:
        message = self.link.receive()
        self.owes -= isinstance(message, TornDown)
        return message


class Leader:
    """Node 0: holds a link to each follower, and runs jobs across them."""

    def __init__(self, place: Place, tell: Callable[[str], None]) -> None:
        self.machines: list[Machine] = []
        self._place, self._tell = place, tell
        needs_store = place.nodes > 1 and not place.agent_has_store
        self._store = open_store(place, serve=True) if needs_store else None
        self._peers = {node: _Peer(place, node) for node in range(1, place.nodes)}
        self._interface: str | None = None

    def gather(self, own: NodeHello, selects: bool) -> list[str]:
        """Waits for every node, and returns the objections to going on. Raises NodeLost."""
        hellos, peers = [own], list(self._peers.values())
        for peer in peers:
            hello = self._next(peer, NodeHello, peers, _TELL_AFTER)
            if hello is None:
                self._tell(f"distgpu: waiting for {peer.name} to collect")
            hellos.append(hello or self._await(peer, NodeHello, peers))
            peer.machine = hellos[-1].machine
        # Our own name may resolve to loopback here, so a follower's address shows the way out.
        address = network.own_address(hello.machine.address for hello in hellos[1:])
        self._interface = network.gloo_interface(address)
        self.machines = [dataclasses.replace(own.machine, address=self._place.host)]
        self.machines += [hello.machine for hello in hellos[1:]]
        for peer in peers:
            peer.link.send(Welcome(tuple(self.machines)))
        return agreement.objections(hellos, selects)

    def loss(self) -> str | None:
        """Between jobs: the first node that is gone, if one is."""
        for peer in self._peers.values():
            if peer.link.is_over:
                while not peer.link.ended:
                    peer.receive()
                return peer.loss
        return None

    def run(self, assign: Assign, plan: LaunchPlan, launcher: Launcher, host: Host) -> Result:
        """Runs a job. Raises NodeLost or NodeDeclined if its ranks could not all be started."""
        offers = [len(machine.gpus) for machine in self.machines]
        divided = shares.divide(plan.world_size, plan.placement.gpus, offers)
        peers = [self._peers[share.node] for share in divided if share.node]
        if not peers:
            return launcher.run(plan, host)
        self._settle(peers)  # answers about an earlier test must not pass for this one's
        with contextlib.ExitStack() as stack:
            for peer in peers:
                peer.link.send(assign)
                peer.has_fixtures, peer.owes = True, peer.owes + 1
                stack.callback(peer.link.send, EndJob())
            ports = {0: stack.enter_context(network.reserved_port())}
            if divided[0].node == 0:  # load now, while the others do
                launcher.warm_up(plan)
            ports |= {peer.node: self._await(peer, Ready, peers).port for peer in peers}
            orders = self._orders(plan, divided, ports[divided[0].node])
            local = None
            # One by one, in an order that all runs share: else two could each hold the GPUs
            # that the other waits for.
            for node in sorted(orders, key=lambda node: self.machines[node].host):
                go = orders[node]
                if node:
                    self._peers[node].link.send(go)
                    self._await(self._peers[node], Running, peers)
                    continue
                own = dataclasses.replace(plan, placement=go.placement)
                with network.gloo_on(self._interface):
                    local = stack.enter_context(launcher.start(own, go.layout, host))
            remote = {
                rank: self._peers[share.node]
                for share in divided
                for rank in range(share.first_rank, share.first_rank + share.ranks)
                if share.node
            }
            result = Supervisor(
                _SpreadRanks(local.ranks if local else None, remote), plan, host
            ).watch()
        if len(divided) > 1:
            result.summary_lines.append(f"{{}} spanned {len(divided)} nodes")
        return dataclasses.replace(result, route=local.route if local else None)

    def tear_down(self, next_test: str | None, leaves_scope: bool) -> list[str]:
        """Waits for the followers' teardown of a test, and returns its errors."""
        peers = [peer for peer in self._peers.values() if not peer.link.is_over]
        for peer in peers:
            if leaves_scope and peer.has_fixtures:
                peer.link.send(Advance(next_test))
                peer.owes += 1
        return self._settle(peers)

    def close(self, goodbye: Goodbye) -> None:
        for peer in self._peers.values():
            peer.link.leave(goodbye)
        for peer in self._peers.values():
            peer.link.close()
        self._store = None

    def _orders(self, plan: LaunchPlan, divided: Sequence[Share], port: int) -> dict[int, Go]:
        store = StoreAddress(self._place.host, self._place.port, f"distgpu/{uuid.uuid4().hex}")
        master = self.machines[divided[0].node].address
        orders = {}
        for index, share in enumerate(divided):
            layout = NodeLayout(share.first_rank, share.ranks)
            if len(divided) > 1:
                layout = NodeLayout(
                    share.first_rank, share.ranks, index, len(divided), master, port, store
                )
            placement = dataclasses.replace(plan.placement, gpus=share.gpus)
            orders[share.node] = Go(layout, placement, plan.timeout)
        return orders

    def _settle(self, peers: Iterable[_Peer]) -> list[str]:
        errors = []
        for peer in peers:
            try:
                while peer.owes > 0:
                    if error := self._await(peer, TornDown, ()).error:
                        errors.append(f"{peer.name}: {error}")
            except NodeLost as lost:
                errors.append(str(lost))
        return errors

    def _await(self, peer: _Peer, kind: type[T], needed: Sequence[_Peer]) -> T:
        while (message := self._next(peer, kind, needed, _TELL_AFTER)) is None:
            pass
        return message

    def _next(
        self, peer: _Peer, kind: type[T], needed: Sequence[_Peer], timeout: float
    ) -> T | None:
        """Raises NodeLost if this peer goes, or one of those `needed`."""
        step = 0.25
        while timeout > 0:
            while (message := peer.receive()) is not None:
                if isinstance(message, kind):
                    return message
                if isinstance(message, Note):
                    self._tell(f"{peer.name}: {message.text}")
                elif isinstance(message, Declined) and kind is not TornDown:
                    raise NodeDeclined(peer.name, message)
            if peer.link.ended:
                raise NodeLost(peer.loss)
            if any(other.link.is_over for other in needed if other is not peer):
                raise NodeLost(self.loss())
            if not readable([peer.link.fileno()], step):
                timeout -= step
        return None


class _SpreadRanks:
    """This machine's ranks and those of followers, as one stream of events."""

    def __init__(self, local: LocalRanks | None, remote: dict[int, _Peer]) -> None:
        self._local = local
        self._live = dict(remote)

    def send(self, rank: int, message: object, fds: Sequence[int] = ()) -> None:
        if rank in self._live:
            self._live[rank].link.send(Relayed(rank, message))  # type: ignore[arg-type]
        elif self._local:
            self._local.send(rank, message, fds)

    def poll(self, timeout: float) -> list[Event]:
        events = self._relayed()
        links = list({peer.link.fileno() for peer in self._live.values()})
        wait = 0 if events else timeout
        if self._local:
            events += self._local.poll(wait, links)
        else:
            readable(links, wait)
        return events + self._relayed()

    def _relayed(self) -> list[Event]:
        events: list[Event] = []
        for peer in dict.fromkeys(self._live.values()):
            gone = ""
            while not gone and (message := peer.receive()) is not None:
                if isinstance(message, Declined):
                    gone = f"{peer.name} gave up: {message.text}"
                elif isinstance(message, Relayed) and self._live.get(message.rank) is peer:
                    events.append((message.rank, message.message))
                    if isinstance(message.message, Exited):
                        del self._live[message.rank]
            if gone or peer.link.ended:
                for rank in [rank for rank, owner in self._live.items() if owner is peer]:
                    events.append((rank, Exited(0, gone or peer.loss)))
                    del self._live[rank]
        return events
