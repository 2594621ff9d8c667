"""Who gets which keys next. Pure: the queue is a list of requests, oldest first."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

# Strict order idles devices while a large request collects them, and no order starves it.
MAX_OVERTAKES = 12


@dataclass
class LeaseRequest:
    """One holder's wish for `count` of `keys`, and those that it was given."""

    holder: str
    pid: int
    keys: list[str]
    count: int
    since: float  # when it began to wait, and later to hold
    taken: list[str] = field(default_factory=list)
    overtaken: int = 0


def serve(queue: list[LeaseRequest], now: float) -> list[LeaseRequest]:
    """Gives keys to each waiting request that may have them now, and returns those requests."""
    closed = {key for request in queue for key in request.taken}
    waiting = [request for request in queue if not request.taken]
    demand = Counter(key for request in waiting for key in request.keys)
    served: list[LeaseRequest] = []
    passed: list[LeaseRequest] = []
    for request in waiting:
        for earlier in passed:
            if earlier.overtaken >= MAX_OVERTAKES:
                closed.update(earlier.keys)
        free = [key for key in request.keys if key not in closed]
        if len(free) < request.count:
            passed.append(request)
            continue
        # Runs see different keys: leave the others those that they can use.
        chosen = set(sorted(free, key=demand.__getitem__)[: request.count])
        request.taken, request.since = [key for key in free if key in chosen], now
        closed |= chosen
        served.append(request)
        for earlier in passed:
            earlier.overtaken += not chosen.isdisjoint(earlier.keys)
    return served
