"""Small seeded delays that bring out races between ranks."""

from __future__ import annotations

import random
from time import sleep

from .._messages import Start

_AT_START = 0.05
_AROUND_CALL = 0.02
_FULL_CALLS = 40  # later delays shrink, so that a long test stays usable

_generator: random.Random | None = None
_calls = 0


def configure(start: Start) -> None:
    global _generator, _calls
    seed = f"{start.jitter}:{start.seed}:{start.rank}"
    _generator, _calls = None if start.jitter is None else random.Random(seed), 0


def at_start() -> None:
    if _generator:
        sleep(_generator.random() * _AT_START)


def around_call() -> None:
    global _calls
    if _generator:
        _calls += 1
        if _generator.random() < _FULL_CALLS / _calls:
            sleep(_generator.random() * _AROUND_CALL)
