"""Replays the ranks' logs under NCCL's ordering, to find the calls that could never finish.

The model, which involves no timing:

- A group has one *communicator* for its collectives and batches. Unless it was opened with
  `device_id`, it has one more for the plain sends and receives of each pair of its members
  (ProcessGroupNCCL::pointToPoint).
- A rank's *host* starts its calls in order. It stops at a *meeting* until all of its ranks have
  come. There is one at the first use of a communicator (initNCCLComm), at its first collective
  (NCCL's ncclCollPreconnectFunc), and at the first message in each direction between two of its
  ranks (NCCL's p2pTaskAppend). With `device_id`, `new_group()` is a meeting of the whole world
  (ncclCommSplit).
- On each rank, a communicator runs its calls one at a time, in order. The calls of a batch run
  together. A send ends with the next receive from that rank, whatever their tags.
- A wait for a call holds up the later calls of the current stream (WorkNCCL::wait). Only a barrier
  holds up the host. On the CPU, all calls count as made on the default stream.

Unless a test opts out, what NCCL only sometimes gets through counts as stuck: a send never ends by
itself, and a rank's collectives on different groups do not overtake each other.

The log does not show where a host waits for its GPU, or a stream for another. Leaving those waits
out can only hide a deadlock.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .log_format import NEW_GROUP, ON_GPU, POINT_TO_POINT, Call, Entry

_BUFFERED = 1 << 20  # elements that a send may leave in NCCL's buffers
_CROSSED = 64  # pairs with different tags that are kept for each sender and receiver
_DEFAULT_STREAM = 0
_MADE_OF_MESSAGES = ("gather", "gather_into_tensor", "scatter", "all_to_all", "all_to_all_single")


class CommunicatorId(NamedTuple):
    group: str
    ranks: frozenset[int]
    for_pair: bool


class Meeting(NamedTuple):
    """A place where the hosts of some ranks wait for each other, once."""

    communicator: CommunicatorId
    kind: Literal["first use", "first collective", "direction"]
    direction: tuple[int, ...] = ()  # the sender and the receiver

    @property
    def ranks(self) -> frozenset[int]:
        return frozenset(self.direction) or self.communicator.ranks


@dataclass(eq=False)
class Step:
    """A collective, a plain send or receive, or a batch."""

    entries: list[Entry]
    communicator: CommunicatorId
    left: int = 1  # what has yet to end: the collective, or each message
    running: bool = False
    after: tuple[Step, ...] = ()  # those that its stream was waiting for when it was started

    @property
    def call(self) -> Call:
        return self.entries[0].call

    @property
    def rank(self) -> int:
        return self.entries[0].rank

    @property
    def is_collective(self) -> bool:
        return self.call.op not in POINT_TO_POINT


class _Action(NamedTuple):
    """One thing that a rank's host does."""

    step: Step
    waits: bool  # for the step; else it starts it
    stream: int | None  # None if it is not known, and then holds nothing up


@dataclass
class _RankReplay:
    program: deque[_Action] = field(default_factory=deque)  # what the host has yet to do
    queues: dict[CommunicatorId, deque[Step]] = field(default_factory=dict)  # started, unfinished
    collectives: deque[Step] = field(default_factory=deque)  # the same, in order over all groups
    streams: dict[int | None, tuple[Step, ...]] = field(default_factory=dict)  # what each awaits
    by_position: dict[int, Step] = field(default_factory=dict)  # all that are unfinished
    batch: list[Entry] = field(default_factory=list)


_Route = tuple[CommunicatorId, int, int]  # with the sender and the receiver
_Message = tuple[Entry, Step]


class Replay:
    """Takes each rank's calls and waits in order, and runs them as far as NCCL could."""

    def __init__(self) -> None:
        self.strict = False
        self.left_out: dict[str, None] = {}  # why some groups are not replayed
        self._ranks: dict[int, _RankReplay] = defaultdict(_RankReplay)
        self._come: dict[Meeting, dict[int, Entry]] = defaultdict(dict)
        self._splits: Counter[int] = Counter()
        self._joined: dict[CommunicatorId, list[Step]] = defaultdict(list)  # a running collective
        self._sends: dict[_Route, deque[_Message]] = defaultdict(deque)
        self._receives: dict[_Route, deque[_Message]] = defaultdict(deque)
        self._crossed: dict[_Route, list[tuple[Entry, Entry]]] = defaultdict(list)
        self._ignored: set[str] = set()  # groups
        self._changed = False

    def add(self, entry: Entry) -> None:
        """Takes a rank's next call."""
        rank, call, _ = entry
        if not call.nccl or call.connects_later or _group(call) in self._ignored:
            return
        if call.background:  # threads have no fixed order
            self.leave_out(call.group, "a group that another thread uses")
        elif call.op in POINT_TO_POINT and call.peer not in call.members:
            self.leave_out(call.group, "a group with a message that has no peer")
        elif call.batched:
            self._ranks[rank].batch.append(entry)
        elif call.peer != rank:  # NCCL refuses that at once
            self._append([entry])

    def end_batch(self, rank: int) -> None:
        entries, self._ranks[rank].batch = self._ranks[rank].batch, []
        if entries and _group(entries[0].call) not in self._ignored:
            self._append(entries)

    def wait(self, rank: int, position: int, stream: int | None = None) -> None:
        """The rank waits for the call at `position` in its log, on a GPU under `stream`."""
        state = self._ranks[rank]
        if step := state.by_position.get(position):
            state.program.append(_action(step, True, stream))

    def leave_out(self, group: str, which: str) -> None:
        """Replays no more of a group. `which` says what is special about it."""
        group = group.removesuffix(ON_GPU)
        self._ignored.add(group)
        self.left_out[f"hangs were not looked for in {which}"] = None
        for rank, state in self._ranks.items():
            for step in self.unfinished(rank):
                if step.communicator.group == group:
                    self._finish(step)
            state.program = deque(action for action in state.program if action.step.left)

    def run(self) -> None:
        """Goes as far as the logs so far allow."""
        self._changed = True
        while self._changed:
            self._changed = False
            for state in self._ranks.values():
                self._advance(state)

    def held_up(self, rank: int, *, at_end: bool) -> Step | None:
        """The step that a rank's host or default stream cannot get past.

        At its end, a rank waits for all that it has started.
        """
        state = self._ranks[rank]
        if state.program:
            return state.program[0].step
        if at_end:
            return next(iter(self.unfinished(rank)), None)
        return next((step for step in state.streams.get(_DEFAULT_STREAM, ()) if step.left), None)

    def meeting_of(self, step: Step) -> Meeting | None:
        """The meeting at which the host waits to start `step`, if it does."""
        program = self._ranks[step.rank].program
        if not program or program[0].step is not step or program[0].waits:
            return None
        return next((each for each in _meetings(step) if self._absent(each)), None)

    def ahead_of(self, step: Step) -> Step:
        """The first of the rank's steps that have to end before this one can run, or this one."""
        state = self._ranks[step.rank]
        while not step.running and step in state.queues.get(step.communicator, ()):
            earlier = self._blocker(state, step)
            if earlier is None:
                break
            step = earlier
        return step

    def needs(self, step: Step) -> set[int]:
        """The ranks that must get further before `step` can end."""
        if meeting := self.meeting_of(step):
            return self._absent(meeting)
        front = self.ahead_of(step)
        if front.is_collective:
            joined = {other.rank for other in self._joined[front.communicator]}
            return set(front.communicator.ranks - joined)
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
        if step.is_collective:
            return []
        if not step.running:
            return step.entries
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
            sent = {call.tag for call in calls if (_group(call), call.op, call.peer) == route}
            wanted = any(receive.call.tag in sent for _, receive in pairs)
            if wanted and communicator.group not in self._ignored:
                return pairs
        return []

    def partial_first_batch(self) -> dict[int, Entry]:
        """The first calls on a group where only some ranks begin with a batch."""
        for meeting, first in self._come.items():
            mixed = len({entry.call.batched for entry in first.values()}) == 2
            ignored = meeting.communicator.group in self._ignored
            if meeting.kind == "first use" and mixed and not ignored:
                return first
        return {}

    def _absent(self, meeting: Meeting) -> set[int]:
        come = self._come[meeting]
        return set() if len(come) == len(meeting.ranks) else set(meeting.ranks - come.keys())

    def _append(self, entries: list[Entry]) -> None:
        rank, call, _ = entries[0]
        if call.op == NEW_GROUP:
            self._splits[rank] += 1
            name = f"split {self._splits[rank]}"
            communicator = CommunicatorId(name, frozenset(call.members), False)
        elif call.peer is not None and not (call.batched or call.eager):
            communicator = CommunicatorId(_group(call), frozenset((rank, call.peer)), True)
        else:
            communicator = CommunicatorId(_group(call), frozenset(call.members), False)
        step = Step(entries, communicator, len(entries))
        state = self._ranks[rank]
        state.by_position.update((entry.position, step) for entry in entries)
        state.program.append(_action(step, False, call.stream))
        if call.blocking:
            state.program.append(_action(step, True, call.stream))

    def _advance(self, state: _RankReplay) -> None:
        while state.program and self._perform(state, state.program[0]):
            state.program.popleft()
        for queue in list(state.queues.values()):
            if queue and not queue[0].running and not self._blocker(state, queue[0]):
                self._start(queue[0])

    def _perform(self, state: _RankReplay, action: _Action) -> bool:
        """Has a rank's host act, and says whether it gets past the action."""
        step, waits, stream = action
        awaited = tuple(earlier for earlier in state.streams.get(stream, ()) if earlier.left)
        if waits:
            if step.call.op == "barrier":
                return not step.left
            if stream is not None and step.left:
                others = (earlier for earlier in awaited if earlier not in (step, *step.after))
                state.streams[stream] = *others, step
            return True
        if not self._meet(step):
            return False
        if step.call.op == NEW_GROUP:
            self._finish(step)
            return True
        step.after = awaited
        state.queues.setdefault(step.communicator, deque()).append(step)
        if self.strict and step.is_collective:
            state.collectives.append(step)
        return True

    def _meet(self, step: Step) -> bool:
        """Brings a host to the meetings of a step, and says whether all others have come."""
        waiting = False
        for meeting in _meetings(step):
            self._come_to(meeting, step)
            waiting |= bool(self._absent(meeting))
            if waiting and meeting.kind != "direction":  # a batch asks for all of those at once
                break
        if not waiting and step.call.op in _MADE_OF_MESSAGES:
            for meeting in _directions_of_collective(step):
                self._come_to(meeting, step)
        return not waiting

    def _come_to(self, meeting: Meeting, step: Step) -> None:
        come = self._come[meeting]
        if step.rank not in come:
            come[step.rank] = step.entries[0]
            self._changed = True

    def _blocker(self, state: _RankReplay, step: Step) -> Step | None:
        """An earlier step of the rank that has to end before this started one can run."""
        first = state.queues[step.communicator][0]
        if first is not step:
            return first
        if self.strict and step.is_collective and state.collectives[0] is not step:
            return state.collectives[0]
        return next((earlier for earlier in step.after if earlier.left), None)

    def _start(self, step: Step) -> None:
        step.running = self._changed = True
        if step.is_collective:
            joined = self._joined[step.communicator]
            joined.append(step)
            if len(joined) == len(step.communicator.ranks):
                for member in self._joined.pop(step.communicator):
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
        send, sender = self._sends[route].popleft()
        receive, receiver = self._receives[route].popleft()
        if send.call.tag != receive.call.tag and len(self._crossed[route]) < _CROSSED:
            self._crossed[route].append((send, receive))
        if not self._is_buffered(send.call):
            self._end_message(sender)
        self._end_message(receiver)

    def _is_buffered(self, call: Call) -> bool:
        return not self.strict and is_small_send(call)

    def _mailbox(self, entry: Entry, step: Step) -> deque[_Message]:
        return (self._sends if entry.call.op == "send" else self._receives)[_route(entry, step)]

    def _end_message(self, step: Step) -> None:
        step.left -= 1
        if not step.left:
            self._finish(step)

    def _finish(self, step: Step) -> None:
        state = self._ranks[step.rank]
        step.left, step.after, self._changed = 0, (), True
        for entry in step.entries:
            del state.by_position[entry.position]
        if step in state.queues.get(step.communicator, ()):
            queue = state.queues[step.communicator]
            queue.remove(step)
            if not queue:
                del state.queues[step.communicator]
            if self.strict and step.is_collective:
                state.collectives.remove(step)


def is_small_send(call: Call) -> bool:
    """Whether NCCL's buffers may take the whole message before its receive has begun."""
    return call.op == "send" and sum(map(math.prod, call.shapes)) <= _BUFFERED


def _group(call: Call) -> str:
    """Where gloo stands in for NCCL beside NCCL itself, both are one group to the model."""
    return call.group.removesuffix(ON_GPU)


def _action(step: Step, waits: bool, stream: int | None) -> _Action:
    return _Action(step, waits, stream if step.call.on_gpu else _DEFAULT_STREAM)


def _meetings(step: Step) -> Iterator[Meeting]:
    """Those that a host must get through to start a step, in order."""
    call, communicator = step.call, step.communicator
    if call.connected:
        return
    if not call.eager or call.op == NEW_GROUP:
        yield Meeting(communicator, "first use")
    if not step.is_collective:
        for entry in step.entries:
            yield Meeting(communicator, "direction", _route(entry, step)[1:])
    elif call.op not in _MADE_OF_MESSAGES:
        yield Meeting(communicator, "first collective")


def _directions_of_collective(step: Step) -> Iterator[Meeting]:
    """Those that a collective connects by being made of ncclSend and ncclRecv (nccl.cpp)."""
    op, root = step.call.op, step.call.root
    for peer in step.communicator.ranks - {step.rank}:
        for sender, receiver in ((step.rank, peer), (peer, step.rank)):
            if root is None or root == (sender if op == "scatter" else receiver):
                yield Meeting(step.communicator, "direction", (sender, receiver))


def _route(entry: Entry, step: Step) -> _Route:
    peer = entry.call.peer or 0
    if entry.call.op == "send":
        return step.communicator, entry.rank, peer
    return step.communicator, peer, entry.rank
