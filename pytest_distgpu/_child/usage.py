"""Counts a child's collectives and its peak memory, for the table of `distgpu run`."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from typing import Any

from .._check import kernels
from .._core import procfs
from .messages import Usage

_recording = contextlib.ExitStack()  # never closed
_uncounted: list[kernels.Collective] = []
_calls: dict[str, tuple[int, int]] = {}
_peaks: dict[int, int] = {}
_lock = threading.RLock()


@functools.cache
def count_calls() -> None:
    global _uncounted
    _uncounted = _recording.enter_context(kernels.record_collectives())


@functools.cache
def watch_memory() -> None:
    """Keeps the peak of the whole run, although training loops reset torch's at each log line."""
    core: Any = sys.modules["torch"]._C
    plain = core._accelerator_resetPeakStats

    def reset(index: int) -> None:
        _note_peaks()
        plain(index)

    core._accelerator_resetPeakStats = reset
    procfs.in_forks(_forget)


def _forget() -> None:
    global _lock
    _lock = threading.RLock()
    _uncounted.clear()
    _calls.clear()
    _peaks.clear()


def _note_peaks() -> None:
    from .._simulate import gpus

    torch = sys.modules["torch"]
    if not torch.cuda.is_initialized():
        return
    with _lock:
        for index, gpu in enumerate(gpus.visible()):
            if peak := torch._C._accelerator_getDeviceStats(index)["allocated_bytes"]["all"][
                "peak"
            ]:
                _peaks[gpu] = max(peak, _peaks.get(gpu, 0))


def so_far() -> Usage:
    with _lock:
        _note_peaks()
        new = _uncounted[:]
        del _uncounted[: len(new)]  # other threads add to it meanwhile
        for call in new:
            count, size = _calls.get(call.op, (0, 0))
            _calls[call.op] = count + 1, size + call.nbytes
        return Usage(dict(_calls), dict(_peaks))
