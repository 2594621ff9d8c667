"""The moments at which recorded runs could have crashed, and the choice among too many."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .._core.stacks import grouped
from .recording import Change
from .states import State, half_written


@dataclass(frozen=True, eq=False)
class CrashPoint:
    """The moment after a change, or in the middle of it if it is `torn`."""

    state: State
    change: Change
    torn: bool = False
    following: Change | None = None  # the change that the crash prevents


def timeline(changes: Sequence[Change]) -> Iterator[CrashPoint]:
    """Yields the crash points of one run, in order."""
    for change, following in itertools.zip_longest(changes, changes[1:]):
        path = change.cause.written
        if path and (state := half_written(change.before, change.after, path)):
            yield CrashPoint(state, change, torn=True)
        yield CrashPoint(change.after, change, following=following)


def distinct(timelines: Sequence[Sequence[CrashPoint]]) -> list[CrashPoint]:
    """Returns the first crash point of each state."""
    first: dict[State, CrashPoint] = {}
    for point in itertools.chain(*timelines):
        first.setdefault(point.state, point)
    return list(first.values())


def sample(points: Sequence[CrashPoint], size: int) -> list[CrashPoint]:
    """Returns at most `size` of the points, in their order, and always the same ones.

    The places in the code that make changes take turns, so that the thousand writes of one large
    file do not crowd out the one rename that matters. The end of a run is always among them, as
    the state that most surely has a checkpoint.
    """
    generator = random.Random(0)
    places = grouped(points, lambda point: (point.change.cause.frames, point.torn))
    generator.shuffle(places)
    for place in places:
        generator.shuffle(place)
    turns = itertools.chain.from_iterable(itertools.zip_longest(*places))
    ends = [point for point in points if not point.torn and not point.following]
    in_order = dict.fromkeys([*ends[:1], *filter(None, turns)])
    chosen = set(itertools.islice(in_order, size))
    return [point for point in points if point in chosen]
