"""Pairs up the ranks' calls as their logs arrive, and forgets those that agree."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._messages import LOG_ENDED, LOG_ERROR, LOG_UNKNOWN, Call

_HISTORY = 3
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


def squeezed(call: Call) -> tuple[tuple[int, ...], ...]:
    # A scalar against a one-element tensor is the same data.
    return tuple(tuple(size for size in shape if size != 1) for shape in call.shapes)


def difference(one: Entry, other: Entry) -> str | None:
    """The field in which two calls that must pair up do not."""
    a, b = one.call, other.call
    if a.op != b.op and a.op not in POINT_TO_POINT:
        return "op"
    if a.dtype != b.dtype:
        return "dtype"
    if a.shapes != b.shapes and squeezed(a) != squeezed(b):
        return "shape"
    if a.reduce_op != b.reduce_op:
        return "reduce op"
    if a.root != b.root:
        return "root"
    size = len(a.members)
    if a.sends and all(len(v) == size for v in (a.sends, a.receives, b.sends, b.receives)):
        i, j = a.members.index(one.rank), a.members.index(other.rank)
        if a.sends[j] != b.receives[i] or b.sends[i] != a.receives[j]:
            return "split sizes"
    return None


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


class Ledger:
    def __init__(self) -> None:
        self._known: dict[int, dict[str, Call]] = defaultdict(dict)
        self._sequences: dict[tuple[Any, ...], _Sequence] = {}
        # Receives from any rank: who pairs with whom is unknown, so only a balance is kept.
        self._any_source: dict[tuple[str, int, int], int] = {}
        self._mismatches: list[Mismatch] = []
        self._first_error: dict[int, int] = {}
        self._ended: set[int] = set()
        self.positions: Counter[int] = Counter()
        self.recent: dict[int, deque[Entry]] = defaultdict(lambda: deque(maxlen=_HISTORY))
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
            if call := known.get(line):
                self.positions[rank] += 1
                self._enter(Entry(rank, call, self.positions[rank]))
            elif line.startswith("="):
                number, _, fields = line[1:].partition(" ")
                known[number] = Call(*_tuples(json.loads(fields)))
            elif line == LOG_ERROR:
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
            return error < entry.position

        found = [m for m in self._mismatches if not any(map(excused, m.entries.values()))]
        return min(found, key=lambda m: min(e.position for e in m.entries.values()), default=None)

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
                balance = self._any_source.get(self._inbox(entry), 0)
                if balance > 0 if call.op == "send" else balance < 0:
                    peers = set(call.members) - {rank} if call.peer is None else {call.peer}
                    found.append(Unmatched(entry, frozenset(peers), 0))
        return sorted(found, key=lambda item: item.entry.position)

    @property
    def any_source_pending(self) -> bool:
        return any(self._any_source.values())

    @staticmethod
    def _inbox(entry: Entry) -> tuple[str, int, int]:
        call = entry.call
        receiver = call.peer if call.op == "send" and call.peer is not None else entry.rank
        return call.group, receiver, call.tag

    def _enter(self, entry: Entry) -> None:
        rank, call, _ = entry
        self.recent[rank].append(entry)
        if call.op not in POINT_TO_POINT:
            self._pair((call.group,), call.members, entry)
            return
        inbox = self._inbox(entry)
        if call.peer is None and inbox not in self._any_source:
            self._any_source[inbox] = 0
            for key in [key for key in self._sequences if key[:3] == inbox]:
                for slot in self._sequences.pop(key).open:
                    (pending,) = slot.values()
                    self._any_source[inbox] += 1 if pending.call.op == "send" else -1
        if inbox in self._any_source:
            self._any_source[inbox] += 1 if call.op == "send" else -1
        elif call.peer is not None and call.peer != rank:
            sender = rank if call.op == "send" else call.peer
            self._pair((*inbox, sender), (rank, call.peer), entry)

    def _pair(self, key: tuple[Any, ...], parties: tuple[int, ...], entry: Entry) -> None:
        sequence = self._sequences.get(key)
        if sequence is None:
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
                agreed = (*sequence.agreed, *earlier)[-_HISTORY:]
                self._mismatches.append(Mismatch(slot, sequence.closed + index + 1, agreed))
            if sequence.broken or not entry.call.sends:
                break
        slot[entry.rank] = entry
        if len(slot) == len(sequence.parties):
            sequence.open.popleft()
            sequence.closed += 1
            sequence.agreed.append(entry.call)
            if len(key) > 1 and not sequence.open and len(self._sequences) > 1024:
                del self._sequences[key]  # a new tag for each message must not grow memory
