"""The CPU cores that this process may use, and each rank's share of them."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator

from ..._core import procfs

# A test's tensors are small, and starting a pool of 100 threads takes longer than most tests.
_MOST_THREADS = 8


def threads_for_each(ranks: int) -> int:
    """The number of torch threads for each of `ranks` that run at once."""
    return max(1, min(available() // ranks, _MOST_THREADS))


@functools.cache
def available() -> int:
    """The cores that we may use: a container or a Slurm job often sees far more than its quota."""
    seen = len(os.sched_getaffinity(0)) if procfs.LINUX else os.cpu_count() or 1
    return min([seen, *quotas("/proc/self/cgroup", "/sys/fs/cgroup")])


def quotas(membership: str, root: str) -> Iterator[int]:
    """Slurm's allocation, and the limits of our cgroup and its ancestors, in whole cores."""
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        if (value := os.environ.get(name, "")).isdecimal() and int(value):
            yield int(value)
    for line in _words(membership):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if controllers and "cpu" not in controllers.split(","):
            continue
        parts = path.split("/")
        # In a container the mount's top is our own cgroup, whatever path is given for it.
        for depth in range(len(parts)):
            folder = os.path.join(root, controllers, *parts[: depth + 1])
            version_1 = _words(f"{folder}/cpu.cfs_quota_us") + _words(f"{folder}/cpu.cfs_period_us")
            limit = _words(f"{folder}/cpu.max") or version_1
            if len(limit) == 2 and limit[0].isdecimal():  # else "max" or -1
                yield math.ceil(int(limit[0]) / int(limit[1]))


def _words(path: str) -> list[str]:
    with contextlib.suppress(OSError), open(path) as file:
        return file.read().split()
    return []
