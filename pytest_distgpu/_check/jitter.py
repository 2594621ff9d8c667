"""Small seeded delays that bring out races between ranks."""

from __future__ import annotations

import random
from time import sleep

from .._core.messages import Start

# Seconds, for the rank that goes last. They differ so that one delay does not cancel another.
_AT_START = 0.06
_AROUND_CALL = 0.025
_FULL_CALLS = 20  # later delays get rarer, so that a long test stays usable

_generator: random.Random | None = None
_place = (0, 1)
_calls = 0


def configure(start: Start) -> None:
    global _generator, _place, _calls
    _generator = None if start.jitter is None else random.Random(f"{start.jitter}:{start.seed}")
    _place, _calls = (start.rank, start.world_size), 0


def at_start() -> None:
    if _generator:
        _take_turns(_generator, _AT_START)


def around_call() -> None:
    global _calls
    if _generator:
        _calls += 1
        if _generator.random() < _FULL_CALLS / _calls:
            _take_turns(_generator, _AROUND_CALL)


def _take_turns(generator: random.Random, longest: float) -> None:
    # All ranks draw the same order. Independent delays are often too close for a seed to repeat.
    rank, size = _place
    if turn := generator.sample(range(size), size)[rank]:
        sleep(longest * turn / (size - 1))
