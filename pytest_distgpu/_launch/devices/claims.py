"""Takes a job's share of the machine, and says how its ranks find that share."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

from ..._core.messages import Note
from ..plan import Host, LaunchPlan
from . import cores, inventory, leases

# Ranks wait for each other much of the time, so a core can carry a few.
_RANKS_PER_CORE = 3


class Claims:
    """One launcher's share of the machine. GPUs stay leased until they are released."""

    def __init__(self, shares_cores: bool) -> None:
        self._shares_cores = shares_cores
        self._lease = contextlib.ExitStack()
        self.gpus: list[str] = []  # the tokens of those that it holds

    @contextlib.contextmanager
    def claim(self, plan: LaunchPlan, ranks: int, host: Host) -> Iterator[dict[str, str]]:
        """Yields the variables for the ranks' environment. GPUs that it holds are used again."""

        def tell(text: str) -> None:
            host.note(None, Note(text))

        variables = {}
        machine = inventory.take()
        if machine.gpus:
            if not self.gpus:
                self.gpus = self._lease.enter_context(gpus(plan.placement.gpus, plan.name, tell))
            variables = inventory.showing_only(self.gpus)
        with contextlib.ExitStack() as held:
            if self._shares_cores and (machine.simulated or not plan.placement.gpus):
                slots = [str(slot) for slot in range(cores.available() * _RANKS_PER_CORE)]
                count = min(ranks, len(slots))
                held.enter_context(leases.lease("cpu", slots, count, plan.name, tell))
            yield {**variables, **leases.inherited_variables()}

    def release_gpus(self) -> None:
        self.gpus = []
        self._lease.close()


@contextlib.contextmanager
def gpus(
    count: int, holder: str, tell: Callable[[str], None], for_all_threads: bool = False
) -> Iterator[list[str]]:
    """Yields what to put in CUDA_VISIBLE_DEVICES."""
    machine = inventory.take()
    tokens = {gpu.key: gpu.token for gpu in machine.gpus}
    if not count or machine.simulated:  # each test and node has simulated ones to itself
        yield list(itertools.islice(itertools.cycle(tokens.values()), count))
        return
    with leases.lease(
        "gpu", list(tokens), count, holder, tell, for_all_threads=for_all_threads
    ) as keys:
        yield [tokens[key] for key in keys]
