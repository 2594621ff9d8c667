"""Replays the ranks' logs under NCCL's ordering, to find the calls that could never finish.

The model, which involves no timing:

- A group has one *communicator* for its collectives and batches, and one for the plain sends and
  receives of each pair of its members. The first use of one blocks until all its ranks have come.
- On each rank, a communicator runs its calls one at a time, in order. The calls of a batch run
  together. A send ends with the next receive from that rank, whatever their tags.
- A wait for a call holds up all later calls of that rank.

Under strict, what NCCL only sometimes gets through counts as stuck: a send never ends by itself,
and a rank's collectives on different groups do not overtake each other.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .log_format import POINT_TO_POINT, Call, Entry

_BUFFERED = 1 << 20  # elements that a send may leave in NCCL's buffers
_CROSSED = 64  # pairs with different tags that are kept for each sender and receiver


class Communicator(NamedTuple):
    group: str
    ranks: frozenset[int]
    for_pair: bool


@dataclass(eq=False)
class Step:
    """A collective, a plain send or receive, or a batch."""

    entries: list[Entry]
    communicator: Communicator
    left: int = 1  # what has yet to end: the collective, or each message
    running: bool = False

    @property
    def call(self) -> Call:
        return self.entries[0].call

    @property
    def rank(self) -> int:
        return self.entries[0].rank

    @property
    def is_collective(self) -> bool:
        return self.call.op not in POINT_TO_POINT


@dataclass
class _Rank:
    program: deque[tuple[Step, bool]] = field(default_factory=deque)  # a step, and "wait for it"
    queues: dict[Communicator, deque[Step]] = field(default_factory=dict)  # started, unfinished
    collectives: deque[Step] = field(default_factory=deque)  # the same, in order over all groups
    by_position: dict[int, Step] = field(default_factory=dict)
    batch: list[Entry] = field(default_factory=list)


_Route = tuple[Communicator, int, int]  # with the sender and the receiver
_Message = tuple[Entry, Step]


class Replay:
    """Takes each rank's calls and waits in order, and runs them as far as NCCL could."""

    def __init__(self) -> None:
        self.strict = False
        self._ranks: dict[int, _Rank] = defaultdict(_Rank)
        self._first: dict[Communicator, dict[int, Entry]] = defaultdict(dict)  # of those that came
        self._meeting: dict[Communicator, list[Step]] = defaultdict(list)
        self._sends: dict[_Route, deque[_Message]] = defaultdict(deque)
        self._receives: dict[_Route, deque[_Message]] = defaultdict(deque)
        self._crossed: dict[_Route, list[tuple[Entry, Entry]]] = defaultdict(list)
        self._ignored: set[str] = set()  # groups
        self._changed = False

    def add(self, entry: Entry) -> None:
        """Takes a rank's next call."""
        rank, call, _ = entry
        if not call.nccl or call.group in self._ignored:
            return
        # Threads have no fixed order, and torch's pipelines count on a group that connects eagerly.
        message = call.op in POINT_TO_POINT
        peerless = message and (call.peer is None or (call.peer == rank and not call.batched))
        if call.background or peerless or (message and call.by_torch):
            self._ignore(call.group)
        elif call.batched:
            self._ranks[rank].batch.append(entry)
        else:
            self._append([entry])

    def end_batch(self, rank: int) -> None:
        entries, self._ranks[rank].batch = self._ranks[rank].batch, []
        if entries and entries[0].call.group not in self._ignored:
            self._append(entries)

    def wait(self, rank: int, position: int) -> None:
        """The rank waits for the call at `position` in its log."""
        state = self._ranks[rank]
        batches = (
            s
            for s in state.by_position.values()
            if s.entries[0].position <= position <= _position(s)
        )
        if step := state.by_position.get(position) or next(batches, None):
            state.program.append((step, True))

    def run(self) -> None:
        """Goes as far as the logs so far allow."""
        self._changed = True
        while self._changed:
            self._changed = False
            for state in self._ranks.values():
                self._advance(state)

    def held_up(self, rank: int, *, at_end: bool) -> Step | None:
        """The step that a rank cannot get past. At its end, it waits for all that it started."""
        state = self._ranks[rank]
        if state.program:
            return state.program[0][0]
        return min(self.unfinished(rank), key=_position, default=None) if at_end else None

    def is_connecting(self, step: Step) -> bool:
        """Whether it is the first use of its communicator, and some rank has not come."""
        return not step.call.eager and bool(self._not_come(step))

    def ahead_of(self, step: Step) -> Step:
        """The rank's step that has to end before this one can run, or else this one."""
        state = self._ranks[step.rank]
        queue = state.queues.get(step.communicator, deque())
        if step.running or step not in queue:
            return step
        return self.ahead_of(state.collectives[0] if queue[0] is step else queue[0])

    def needs(self, step: Step) -> set[int]:
        """The ranks that must get further before `step` can end."""
        if self.is_connecting(step):
            return self._not_come(step)
        front = self.ahead_of(step)
        if front.is_collective:
            met = {other.rank for other in self._meeting[front.communicator]}
            return set(front.communicator.ranks - met)
        return {entry.call.peer or 0 for entry in self.open_messages(front)}

    def in_cycles(self, stuck: Mapping[int, Step]) -> dict[int, Step]:
        """Of the ranks that are held up at these steps, those that a cycle among them holds."""
        held = dict(stuck)
        while free := [rank for rank, step in held.items() if not self.needs(step) & held.keys()]:
            for rank in free:
                del held[rank]
        return held

    def open_messages(self, step: Step) -> list[Entry]:
        """Those of a step's sends and receives that have not ended."""
        if not step.running:
            return [] if step.is_collective else step.entries
        return [entry for entry in step.entries if (entry, step) in self._mailbox(entry, step)]

    def unfinished(self, rank: int) -> list[Step]:
        """In the order in which the rank made them."""
        return list(dict.fromkeys(self._ranks[rank].by_position.values()))

    def swapped(self) -> list[tuple[Entry, Entry]]:
        """Sends and the receives that they meet, where tags would have paired them otherwise."""
        for (communicator, sender, receiver), pairs in self._crossed.items():
            later = (entry for step in self.unfinished(sender) for entry in step.entries)
            calls = [entry.call for entry in (*later, *(send for send, _ in pairs))]
            route = communicator.group, "send", receiver
            sent = {call.tag for call in calls if (call.group, call.op, call.peer) == route}
            wanted = any(receive.call.tag in sent for _, receive in pairs)
            if wanted and communicator.group not in self._ignored:
                return pairs
        return []

    def partial_first_batch(self) -> dict[int, Entry]:
        """The first calls on a group where only some ranks begin with a batch."""
        for communicator, first in self._first.items():
            calls = [entry.call for entry in first.values()]
            mixed = len({call.batched for call in calls}) == 2 and not calls[0].eager
            if mixed and communicator.group not in self._ignored:
                return first
        return {}

    def _not_come(self, step: Step) -> set[int]:
        return set(step.communicator.ranks - self._first[step.communicator].keys())

    def _append(self, entries: list[Entry]) -> None:
        rank, call, _ = entries[0]
        if call.peer is not None and not (call.batched or call.eager):
            communicator = Communicator(call.group, frozenset((rank, call.peer)), True)
        else:
            communicator = Communicator(call.group, frozenset(call.members), False)
        step = Step(entries, communicator, len(entries))
        state = self._ranks[rank]
        state.by_position[entries[-1].position] = step
        state.program.append((step, False))
        if call.blocking:
            state.program.append((step, True))
        if not self.strict:  # on NCCL itself, the log shows that the host has got this far
            self._first[communicator].setdefault(rank, entries[0])

    def _ignore(self, group: str) -> None:
        self._ignored.add(group)
        for rank, state in self._ranks.items():
            for step in self.unfinished(rank):
                if step.call.group == group:
                    self._finish(step)
            state.program = deque(item for item in state.program if item[0].call.group != group)

    def _advance(self, state: _Rank) -> None:
        while state.program:
            step, waits = state.program[0]
            if not waits and step.rank not in self._first[step.communicator]:
                self._first[step.communicator][step.rank] = step.entries[0]
                self._changed = True
            if step.left if waits else self.is_connecting(step):
                break
            state.program.popleft()
            if not waits:
                state.queues.setdefault(step.communicator, deque()).append(step)
                if self.strict and step.is_collective:
                    state.collectives.append(step)
        for step in list(self._runnable(state)):
            self._start(step)

    def _runnable(self, state: _Rank) -> Iterator[Step]:
        for step in (queue[0] for queue in state.queues.values()):
            in_turn = not (self.strict and step.is_collective) or state.collectives[0] is step
            if in_turn and not step.running:
                yield step

    def _start(self, step: Step) -> None:
        step.running = self._changed = True
        if step.is_collective:
            meeting = self._meeting[step.communicator]
            meeting.append(step)
            if len(meeting) == len(step.communicator.ranks):
                for member in self._meeting.pop(step.communicator):
                    self._finish(member)
            return
        for entry in step.entries:
            self._mailbox(entry, step).append((entry, step))
            if self._is_buffered(entry.call):
                self._end_message(step)
            route = _route(entry, step)
            if self._sends[route] and self._receives[route]:
                self._deliver(route)

    def _deliver(self, route: _Route) -> None:
        (send, sender), (receive, receiver) = (
            self._sends[route].popleft(),
            self._receives[route].popleft(),
        )
        if send.call.tag != receive.call.tag and len(self._crossed[route]) < _CROSSED:
            self._crossed[route].append((send, receive))
        if not self._is_buffered(send.call):
            self._end_message(sender)
        self._end_message(receiver)

    def _is_buffered(self, call: Call) -> bool:
        small = sum(map(math.prod, call.shapes)) <= _BUFFERED
        return call.op == "send" and small and not self.strict

    def _mailbox(self, entry: Entry, step: Step) -> deque[_Message]:
        return (self._sends if entry.call.op == "send" else self._receives)[_route(entry, step)]

    def _end_message(self, step: Step) -> None:
        step.left -= 1
        if not step.left:
            self._finish(step)

    def _finish(self, step: Step) -> None:
        state = self._ranks[step.rank]
        step.left, self._changed = 0, True
        del state.by_position[_position(step)]
        for queue in (state.queues.get(step.communicator, deque()), state.collectives):
            if step in queue:
                queue.remove(step)
        if not state.queues.get(step.communicator, True):
            del state.queues[step.communicator]


def _route(entry: Entry, step: Step) -> _Route:
    ends = entry.rank, entry.call.peer or 0
    sender, receiver = ends if entry.call.op == "send" else ends[::-1]
    return step.communicator, sender, receiver


def _position(step: Step) -> int:
    return step.entries[-1].position
