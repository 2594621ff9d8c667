"""Lines for the terminal summary, from any code in a rank or in the pytest process.

A rank sends each notice to its supervisor, which adds it again in its own process. There it waits
until the plugin takes it. Unlike a test's summary lines, a notice is printed exactly as given.
"""

from __future__ import annotations

from collections.abc import Callable

_seen: set[str] = set()
_waiting: list[str] = []
_deliver: Callable[[str], None] = _waiting.append


def add(text: str) -> None:
    """Has `distgpu: <text>` printed at the end of the run, once for each distinct text.

    Any thread may call this. Repeating a text costs one look-up in a set.
    """
    if text not in _seen:
        _seen.add(text)
        _deliver(text)


def take() -> list[str]:
    """Removes and returns the notices that have not been passed on yet."""
    return [_waiting.pop(0) for _ in range(len(_waiting))]


def forward_to(deliver: Callable[[str], None] = _waiting.append) -> None:
    """Gives `deliver` the waiting notices and all later ones. A rank calls this before each job.

    With no argument, they wait here again.
    """
    global _deliver
    _deliver = deliver
    _seen.clear()
    for text in take():
        add(text)


def end_run() -> None:
    """Lets another pytest run in this process give the same notices again."""
    _seen.clear()
