"""Takes a job's share of the machine, and says how its ranks find that share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ..._core import procfs, settings
from ..._core.messages import Note
from ..plan import Host, LaunchPlan
from . import inventory, leases

# Ranks wait for each other much of the time, so a core can carry a few.
_RANKS_PER_CORE = 3


@contextlib.contextmanager
def claim(plan: LaunchPlan, ranks: int, shares_cores: bool, host: Host) -> Iterator[dict[str, str]]:
    """Yields the variables for the ranks' environment."""

    def tell(text: str) -> None:
        host.note(None, Note(text))

    variables = {}
    with contextlib.ExitStack() as held:
        if inventory.take().gpus:
            tokens = held.enter_context(gpus(plan.placement.gpus, plan.name, tell))
            variables = inventory.showing_only(tokens)
        if shares_cores and (settings.simulated_gpus or not plan.placement.gpus):
            slots = [str(slot) for slot in range(procfs.cores() * _RANKS_PER_CORE)]
            held.enter_context(leases.lease("cpu", slots, min(ranks, len(slots)), plan.name, tell))
        yield {**variables, **leases.inherited_variables()}


@contextlib.contextmanager
def gpus(
    count: int, holder: str, tell: Callable[[str], None], for_all_threads: bool = False
) -> Iterator[list[str]]:
    """Yields what to put in CUDA_VISIBLE_DEVICES."""
    tokens = {gpu.key: gpu.token for gpu in inventory.take().gpus}
    if not count or settings.simulated_gpus:  # each process has simulated ones to itself
        yield list(tokens.values())[:count]
        return
    with leases.lease(
        "gpu", list(tokens), count, holder, tell, for_all_threads=for_all_threads
    ) as keys:
        yield [tokens[key] for key in keys]
