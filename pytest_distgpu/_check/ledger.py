"""Pairs up the ranks' calls as their logs arrive, and forgets those that agree."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from . import log_format as log
from .agreement import difference, is_empty, is_transitive
from .errors import Errors
from .log_format import NEW_GROUP, ON_GPU, POINT_TO_POINT, QUIET, Call, Entry, Race
from .replay import Replay

_HISTORY = 3
_TRACED = 256  # of each rank's last calls, to which an error can be traced
_MISMATCHES = 8  # in one sequence; after one, the later calls are often all out of step
_IDLE_SEQUENCES = 1024  # a new tag or group for each call must not grow memory


@dataclass(frozen=True)
class Mismatch:
    """Calls that must pair up and do not agree."""

    entries: dict[int, Entry]  # ranks that arrive later are added
    number: int  # of the call in its group, or between the two ranks
    agreed: tuple[Call, ...]


@dataclass(frozen=True)
class Unmatched:
    """A call that the `missing` ranks have yet to make."""

    entry: Entry
    missing: frozenset[int]
    number: int


@dataclass
class _Sequence:
    """The calls of one group, or the messages of one sender, receiver and tag."""

    parties: frozenset[int]
    open: deque[_Slot] = field(default_factory=deque)
    closed: int = 0
    made: Counter[int] = field(default_factory=Counter)
    agreed: deque[Call] = field(default_factory=lambda: deque(maxlen=_HISTORY))
    mismatches: int = 0  # that no error has explained


@dataclass
class _Slot:
    """The calls that pair up at one place of a sequence."""

    sequence: _Sequence
    entries: dict[int, Entry] = field(default_factory=dict)
    mismatched: bool = False


@dataclass
class _Inbox:
    """Messages to a rank that receives from any source, where who pairs with whom is unknown.

    Such a rank cannot know the size of what comes next, so only dtypes are compared.
    """

    balance: int = 0  # sends less receives
    unpaired: dict[str, deque[Entry]] = field(default_factory=dict)  # by dtype
    comparable: bool = True

    def add(self, entry: Entry) -> None:
        call = entry.call
        self.balance += 1 if call.op == "send" else -1
        self.comparable &= not is_empty(call)  # an empty message fits a buffer of any dtype
        alike = self.unpaired.setdefault(call.dtype, deque())
        if not alike or alike[0].call.op == call.op:
            alike.append(entry)
        elif alike.popleft() and not alike:
            del self.unpaired[call.dtype]


class Ledger:
    """What the logs of one test's ranks add up to."""

    def __init__(self) -> None:
        self._known: dict[int, dict[str, Call]] = defaultdict(dict)
        self._sequences: dict[tuple[Any, ...], _Sequence] = {}
        self._any_source: dict[tuple[str, int, int], _Inbox] = {}
        self._sweep_at = _IDLE_SEQUENCES
        self._mismatches: list[Mismatch] = []
        self.upheld: Mismatch | None = None  # one that no later error can excuse
        self._errors = Errors()
        self._traces: dict[int, deque[tuple[Entry, _Slot]]]
        self._traces = defaultdict(lambda: deque(maxlen=_TRACED))
        self._refused_messages: dict[tuple[str, str, int], dict[int, int]] = defaultdict(dict)
        self._unpaired_groups: set[str] = set()  # whose messages are out of step
        self._used_groups: set[str] = set()  # by torch's names
        self._ended: set[int] = set()
        self.positions: Counter[int] = Counter()
        self.calls_from: Counter[tuple[int, str, int, str]] = Counter()  # rank, file, line, via
        self.recent: dict[int, deque[Entry]] = defaultdict(lambda: deque(maxlen=_HISTORY))
        # The same without the quiet calls, and numbered without them, for reports.
        self.history: dict[int, deque[Entry]] = defaultdict(lambda: deque(maxlen=_HISTORY))
        self.left_out: dict[str, None] = {}  # why some calls are not in the logs
        self.awaiting: dict[int, int] = {}  # the position of the call whose wait ends a rank's log
        self.races: dict[int, Race] = {}  # the first of each rank
        self.replay = Replay()
        self.stuck_on_gpu: list[int] = []  # ranks that were seen to stand where the replay does
        self._unsound: dict[int, Entry] = {}  # each rank's first call that is wrong in itself
        self._unwaited: dict[tuple[int, str], Entry] = {}  # each rank's last on each group
        self._new_groups: Counter[int] = Counter()

    @property
    def incomplete(self) -> bool:
        return bool(self.left_out)

    @property
    def saw_error(self) -> bool:
        """Whether the backend has raised on some rank."""
        return self._errors.any

    @property
    def out_of_step(self) -> bool:
        """Whether some ranks met an error that others did not, so later calls may not pair up."""
        return self._errors.any_lone

    @property
    def unchecked(self) -> list[str]:
        """Why some calls were not checked. Each completes "not every call was checked:"."""
        reasons = [*filter(None, self.left_out), *self.replay.left_out]
        if self.out_of_step:
            reasons.append("only some ranks met an error of the backend's, and were not followed")
        return reasons

    @property
    def is_settled(self) -> bool:
        """Nothing went wrong and nothing is pending, so the groups are as good as new."""
        pending = self.any_source_pending or any(s.open for s in self._sequences.values())
        return not (pending or self._mismatches or self.saw_error)

    def feed(self, rank: int, text: str) -> None:
        """Takes the next whole lines of a rank's log."""
        known = self._known[rank]
        for line in text.splitlines():
            if rank in self._ended:
                break
            if (call := known.get(line)) is not None:
                self.positions[rank] += 1
                self._enter(Entry(rank, call, self.positions[rank]))
            else:
                self._read(rank, line[:1], line[1:])
        self.replay.run()

    def _read(self, rank: int, kind: str, rest: str) -> None:
        if kind == log.LOG_DEFINE:
            number, _, fields = rest.partition(" ")
            self._known[rank][number] = log.decode_call(fields)
        elif kind in (log.LOG_WAIT, log.LOG_HANDLED):
            position, _, stream = rest.partition(" ")
            self._settle(rank, int(position))
            if kind == log.LOG_WAIT:
                self.awaiting[rank] = int(position)
                self.replay.wait(rank, int(position), int(stream) if stream else None)
        elif kind == log.LOG_BATCH_END:
            self.replay.end_batch(rank)
        elif kind in (log.LOG_ERROR, log.LOG_REFUSED):
            self._note_error(rank, int(rest or 0), refused=kind == log.LOG_REFUSED)
        elif kind == log.LOG_RACE:
            self.races.setdefault(rank, log.decode_race(rest))
        elif kind == log.LOG_STRICT:
            self.replay.strict = True
        elif kind == log.LOG_ENDED:
            self._ended.add(rank)
        elif kind == log.LOG_UNKNOWN:
            self.left_out[rest] = None

    def _settle(self, rank: int, position: int) -> None:
        for key, entry in list(self._unwaited.items()):
            if (entry.rank, entry.position) == (rank, position):
                del self._unwaited[key]

    def _note_error(self, rank: int, position: int, refused: bool) -> None:
        """The backend has raised for the call at `position`, or with 0 for one that is unknown."""
        self._errors.add(rank, position, self.positions[rank], refused)
        unsound = self._unsound.get(rank)
        if unsound and unsound.position == position:
            del self._unsound[rank]  # the backend has said so itself
        for entry, slot in self._traces[rank]:
            if entry.position == position and len(slot.entries) == len(slot.sequence.parties):
                calls = {each.rank: each.position for each in slot.entries.values()}
                if self._errors.share(calls) and slot.mismatched:
                    slot.sequence.mismatches -= 1
        for entry in self.recent[rank]:
            if refused and entry.position == position and entry.call.op in POINT_TO_POINT:
                self._note_refused_message(entry)

    def _note_refused_message(self, entry: Entry) -> None:
        """If each member is refused a message at one line, only the messages are out of step."""
        call = entry.call
        calls = self._refused_messages[call.group, call.file, call.line]
        calls[entry.rank] = entry.position
        if len(calls) == len(call.members) and self._errors.share(calls):
            calls.clear()
            self._unpaired_groups.add(call.group)
            self.replay.leave_out(call.group, "the messages of a group that had refused one")
            for key in [key for key in self._sequences if key[0] == call.group and len(key) > 1]:
                del self._sequences[key]
            for inbox in [inbox for inbox in self._any_source if inbox[0] == call.group]:
                del self._any_source[inbox]

    def unsound(self) -> list[Entry]:
        """Each rank's first call that is wrong whatever the other ranks do."""
        return [self._unsound[rank] for rank in sorted(self._unsound)]

    def never_waited_for(self) -> list[Entry]:
        """Async collectives that had no wait, nor had a later one of the same group."""
        return list(self._unwaited.values())

    def has_ended(self, rank: int) -> bool:
        """Whether the rank has failed or skipped, after which its log says nothing."""
        return rank in self._ended

    def mismatch(self, *, errors_were_caught: bool) -> Mismatch | None:
        """The earliest mismatch that the test did not provoke, or cause by an earlier error."""

        def counts(found: Mismatch) -> bool:
            entries = found.entries.values()
            if any(self._errors.excuse(entry, caught=errors_were_caught) for entry in entries):
                return False
            call = next(iter(entries)).call
            if call.op in POINT_TO_POINT:
                return call.group not in self._unpaired_groups
            return not call.connects_later or call.torch_name in self._used_groups

        found = (m for m in self._mismatches if m is self.upheld or counts(m))
        return min(found, key=lambda m: min(e.position for e in m.entries.values()), default=None)

    def any_source_mismatch(self) -> Mismatch | None:
        """Once every call is in: a message that fits none of the receives from any source."""
        for inbox in self._any_source.values():
            if inbox.comparable and inbox.unpaired and not inbox.balance:
                left = {alike[0].call.op: alike[0] for alike in inbox.unpaired.values()}
                if len(entries := {entry.rank: entry for entry in left.values()}) == 2:
                    return Mismatch(entries, 0, ())
        return None

    def unmatched(self, rank: int) -> list[Unmatched]:
        """The calls of `rank` that some party has yet to make, oldest first."""
        found = [
            Unmatched(entry, missing, sequence.closed + index + 1)
            for key, sequence in self._sequences.items()
            for index, slot in enumerate(sequence.open)
            if (entry := slot.entries.get(rank)) and key[0] == entry.call.group
            if (missing := self._awaited_by(entry, sequence).difference(slot.entries))
        ]
        for entry in self.recent[rank]:
            call = entry.call
            if call.op in POINT_TO_POINT:
                balance = self._any_source.get(self._inbox(entry), _Inbox()).balance
                if balance > 0 if call.op == "send" else balance < 0:
                    peers = set(call.members) - {rank} if call.peer is None else {call.peer}
                    found.append(Unmatched(entry, frozenset(peers), 0))
        return sorted(found, key=lambda item: item.entry.position)

    def _awaited_by(self, entry: Entry, sequence: _Sequence) -> frozenset[int]:
        call = entry.call
        if call.op != NEW_GROUP:
            return sequence.parties
        if call.connects_later:
            return frozenset()
        connecting = entry.rank in call.listed and self.recent[entry.rank][-1] == entry
        return frozenset(call.listed if connecting else ())

    @property
    def any_source_pending(self) -> bool:
        return any(inbox.balance for inbox in self._any_source.values())

    @staticmethod
    def _inbox(entry: Entry) -> tuple[str, int, int]:
        call = entry.call
        receiver = call.peer if call.op == "send" and call.peer is not None else entry.rank
        return call.group, receiver, 0 if call.on_gpu else call.tag  # NCCL ignores tags

    def _enter(self, entry: Entry) -> None:
        rank, call, _ = entry
        if not call.handling:
            self._errors.went_on[rank] = entry.position
        if call.op != NEW_GROUP:
            self._used_groups.add(call.torch_name)
        self.recent[rank].append(entry)
        if call.via not in QUIET:
            history = self.history[rank]
            history.append(Entry(rank, call, history[-1].position + 1 if history else 1))
        self.calls_from[rank, call.file, call.line, call.via] += 1
        self.awaiting.pop(rank, None)
        self.replay.add(entry)
        if call.fault:
            self._unsound.setdefault(rank, entry)
        if call.op not in POINT_TO_POINT:
            if call.watched:
                self._unwaited[rank, call.group] = entry
            self._new_groups[rank] += call.op == NEW_GROUP
            self._pair((call.group,), call.members, entry)
            if call.on_both:  # it takes its turn among the GPU's calls too
                self._pair((call.group + ON_GPU,), call.members, entry)
            return
        if call.group in self._unpaired_groups:
            return
        inbox = self._inbox(entry)
        if call.peer is None and inbox not in self._any_source:
            self._sweep()
            self._any_source[inbox] = _Inbox()
            for key in [key for key in self._sequences if key[:3] == inbox]:
                slots = self._sequences.pop(key).open
                while slots:  # emptied, since a slot and its sequence refer to each other
                    self._any_source[inbox].add(*slots.popleft().entries.values())
        if inbox in self._any_source:
            self._any_source[inbox].add(entry)
        elif call.peer is not None and call.peer != rank:
            sender = rank if call.op == "send" else call.peer
            self._pair((*inbox, sender), (rank, call.peer), entry)

    def _pair(self, key: tuple[Any, ...], parties: tuple[int, ...], entry: Entry) -> None:
        sequence = self._sequences.get(key)
        if sequence is None:
            self._sweep()
            sequence = self._sequences[key] = _Sequence(frozenset(parties))
        index = sequence.made[entry.rank] - sequence.closed
        sequence.made[entry.rank] += 1
        if index == len(sequence.open):
            sequence.open.append(_Slot(sequence))
        slot = sequence.open[index]
        if not slot.mismatched and sequence.mismatches < _MISMATCHES and _differs(entry, slot):
            slot.mismatched = True
            sequence.mismatches += 1
            earlier = [next(iter(sequence.open[i].entries.values())).call for i in range(index)]
            agreed = (*sequence.agreed, *(c for c in earlier if c.via not in QUIET))[-_HISTORY:]
            number = sequence.closed + index + 1
            if entry.call.op == NEW_GROUP:  # each has a sequence of its own
                number = self._new_groups[entry.rank]
            self._mismatches.append(Mismatch(slot.entries, number, agreed))
        slot.entries[entry.rank] = entry
        self._traces[entry.rank].append((entry, slot))
        if len(slot.entries) == len(sequence.parties):
            sequence.open.popleft()
            sequence.closed += 1
            if entry.call.via not in QUIET:
                sequence.agreed.append(entry.call)

    def _sweep(self) -> None:
        """Drops what has nothing pending, which loses only its numbering and history."""
        if len(self._sequences) + len(self._any_source) < self._sweep_at:
            return
        settled = [key for key, inbox in self._any_source.items() if not inbox.unpaired]
        for old in settled[: len(settled) // 2]:
            del self._any_source[old]
        idle = [key for key, sequence in self._sequences.items() if not sequence.open]
        for key in idle[_IDLE_SEQUENCES // 4 :]:  # the first ones are the likeliest to go on
            del self._sequences[key]
        self._sweep_at = max(
            _IDLE_SEQUENCES, 3 * (len(self._sequences) + len(self._any_source)) // 2
        )


def _differs(entry: Entry, slot: _Slot) -> bool:
    """Whether a call disagrees with one of those that came to its slot before it."""
    for other in slot.entries.values():
        if difference(entry, other):
            return True
        if is_transitive(entry.call):
            break
    return False
