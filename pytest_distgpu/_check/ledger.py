"""Pairs up the ranks' calls as their logs arrive, and forgets those that agree."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .log_format import LOG_ENDED, LOG_ERROR, LOG_REFUSED, LOG_UNKNOWN, ON_GPU, QUIET, Call

_HISTORY = 3
_IDLE_SEQUENCES = 1024  # a new tag or group for each call must not grow memory
POINT_TO_POINT = ("send", "recv")


class Entry(NamedTuple):
    rank: int
    call: Call
    position: int  # in this rank's log, from 1


@dataclass(frozen=True)
class Mismatch:
    entries: dict[int, Entry]  # ranks that arrive later are added
    number: int  # of the call in its group, or between the two ranks
    agreed: tuple[Call, ...]


@dataclass(frozen=True)
class Unmatched:
    entry: Entry
    missing: frozenset[int]
    number: int


@dataclass
class _Sequence:
    """The calls of one group, or the messages of one sender, receiver and tag."""

    parties: frozenset[int]
    open: deque[dict[int, Entry]] = field(default_factory=deque)
    closed: int = 0
    made: Counter[int] = field(default_factory=Counter)
    agreed: deque[Call] = field(default_factory=lambda: deque(maxlen=_HISTORY))
    broken: bool = False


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
        self.comparable &= not _is_empty(call)  # an empty message fits a buffer of any dtype
        alike = self.unpaired.setdefault(call.dtype, deque())
        if not alike or alike[0].call.op == call.op:
            alike.append(entry)
        elif alike.popleft() and not alike:
            del self.unpaired[call.dtype]


def is_on_gpu(call: Call) -> bool:
    return call.group.endswith(ON_GPU)


def _is_empty(call: Call) -> bool:
    return all(0 in shape for shape in call.shapes)


def squeezed(call: Call) -> tuple[tuple[int, ...], ...]:
    # A scalar against a one-element tensor is the same data.
    return tuple(tuple(size for size in shape if size != 1) for shape in call.shapes)


def difference(one: Entry, other: Entry) -> str | None:
    """The field in which two calls that must pair up do not."""
    a, b = one.call, other.call
    if a.op != b.op and a.op not in POINT_TO_POINT:
        return "op"
    if a.sends:
        return _exchange_difference(one, other)
    if (a.dtype, a.shapes) != (b.dtype, b.shapes) and not (_is_empty(a) and _is_empty(b)):
        if a.dtype != b.dtype:
            return "dtype"
        if squeezed(a) != squeezed(b) and not _is_flattened_message(a, b):
            return "shape"
    if a.reduce_op and b.reduce_op and a.reduce_op != b.reduce_op:  # an old torch may not tell
        return "reduce op"
    if a.root != b.root:
        return "root"
    return None


def _is_flattened_message(a: Call, b: Call) -> bool:
    """One end has a flat buffer for the same elements, and so no layout to disagree with."""
    if a.op not in POINT_TO_POINT or not len(a.shapes) == len(b.shapes) == 1:
        return False
    (one,), (other,) = squeezed(a), squeezed(b)
    return math.prod(one) == math.prod(other) and 1 in (len(one), len(other))


def _exchange_difference(one: Entry, other: Entry) -> str | None:
    """In an all-to-all, two ranks need agree only on what passes between them."""
    a, b = one.call, other.call
    if any(len(sizes) != len(a.members) for sizes in (a.sends, a.receives, b.sends, b.receives)):
        return None  # the backend refuses this itself
    i, j = a.members.index(one.rank), a.members.index(other.rank)
    if a.sends[j] != b.receives[i] or b.sends[i] != a.receives[j]:
        return "split sizes"
    return "dtype" if a.dtype != b.dtype and (a.sends[j] or b.sends[i]) else None


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


class Ledger:
    def __init__(self) -> None:
        self._known: dict[int, dict[str, Call]] = defaultdict(dict)
        self._sequences: dict[tuple[Any, ...], _Sequence] = {}
        self._any_source: dict[tuple[str, int, int], _Inbox] = {}
        self._sweep_at = _IDLE_SEQUENCES
        self._mismatches: list[Mismatch] = []
        self._first_error: dict[int, int] = {}
        self._refused: set[int] = set()
        self._recovered: set[int] = set()  # made more calls after a refusal, so they caught it
        self._ended: set[int] = set()
        self.positions: Counter[int] = Counter()
        self.calls_from: Counter[tuple[int, str, int, str]] = Counter()  # rank, file, line, via
        self.recent: dict[int, deque[Entry]] = defaultdict(lambda: deque(maxlen=_HISTORY))
        # The same without the quiet calls, and numbered without them, for reports.
        self.history: dict[int, deque[Entry]] = defaultdict(lambda: deque(maxlen=_HISTORY))
        self.incomplete = False  # some calls are not in the logs

    @property
    def saw_error(self) -> bool:
        return bool(self._first_error)

    @property
    def is_settled(self) -> bool:
        """Nothing went wrong and nothing is pending, so the groups are as good as new."""
        pending = self.any_source_pending or any(s.open for s in self._sequences.values())
        return not (pending or self._mismatches or self.saw_error)

    def feed(self, rank: int, text: str) -> None:
        known = self._known[rank]
        for line in text.splitlines():
            if rank in self._ended:
                return
            if (call := known.get(line)) is not None:
                self.positions[rank] += 1
                self._enter(Entry(rank, call, self.positions[rank]))
            elif line.startswith("="):
                number, _, fields = line[1:].partition(" ")
                known[number] = Call(*_tuples(json.loads(fields)))
            elif line in (LOG_ERROR, LOG_REFUSED):
                if line == LOG_REFUSED and rank not in self._first_error:
                    self._refused.add(rank)
                self._first_error.setdefault(rank, self.positions[rank])
            elif line == LOG_ENDED:
                self._ended.add(rank)
            elif line == LOG_UNKNOWN:
                self.incomplete = True

    def mismatch(self, *, errors_were_caught: bool) -> Mismatch | None:
        """The earliest mismatch that the test did not provoke, or cause by an earlier error."""

        def excused(entry: Entry) -> bool:
            error = self._first_error.get(entry.rank, math.inf)
            if errors_were_caught and error < math.inf:
                return error <= entry.position or not entry.call.blocking
            return error < entry.position + (entry.rank in self._recovered)

        found = [m for m in self._mismatches if not any(map(excused, m.entries.values()))]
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
            Unmatched(slot[rank], sequence.parties.difference(slot), sequence.closed + index + 1)
            for sequence in self._sequences.values()
            for index, slot in enumerate(sequence.open)
            if rank in slot
        ]
        for entry in self.recent[rank]:
            call = entry.call
            if call.op in POINT_TO_POINT:
                balance = self._any_source.get(self._inbox(entry), _Inbox()).balance
                if balance > 0 if call.op == "send" else balance < 0:
                    peers = set(call.members) - {rank} if call.peer is None else {call.peer}
                    found.append(Unmatched(entry, frozenset(peers), 0))
        return sorted(found, key=lambda item: item.entry.position)

    @property
    def any_source_pending(self) -> bool:
        return any(inbox.balance for inbox in self._any_source.values())

    @staticmethod
    def _inbox(entry: Entry) -> tuple[str, int, int]:
        call = entry.call
        receiver = call.peer if call.op == "send" and call.peer is not None else entry.rank
        return call.group, receiver, call.tag

    def _enter(self, entry: Entry) -> None:
        rank, call, _ = entry
        if rank in self._refused and not call.handling:
            self._recovered.add(rank)
        self.recent[rank].append(entry)
        if call.via != QUIET:
            history = self.history[rank]
            history.append(Entry(rank, call, history[-1].position + 1 if history else 1))
        self.calls_from[rank, call.file, call.line, call.via] += 1
        if call.op not in POINT_TO_POINT:
            self._pair((call.group,), call.members, entry)
            return
        inbox = self._inbox(entry)
        if call.peer is None and inbox not in self._any_source:
            self._sweep()
            self._any_source[inbox] = _Inbox()
            for key in [key for key in self._sequences if key[:3] == inbox]:
                for slot in self._sequences.pop(key).open:
                    self._any_source[inbox].add(*slot.values())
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
            sequence.open.append({})
        slot = sequence.open[index]
        # Agreement is transitive, but for split sizes.
        for other in slot.values() if not sequence.broken else ():
            if difference(entry, other):
                sequence.broken = True
                earlier = [next(iter(sequence.open[i].values())).call for i in range(index)]
                agreed = (*sequence.agreed, *(c for c in earlier if c.via != QUIET))[-_HISTORY:]
                self._mismatches.append(Mismatch(slot, sequence.closed + index + 1, agreed))
            if sequence.broken or not entry.call.sends:
                break
        slot[entry.rank] = entry
        if len(slot) == len(sequence.parties):
            sequence.open.popleft()
            sequence.closed += 1
            if entry.call.via != QUIET:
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
