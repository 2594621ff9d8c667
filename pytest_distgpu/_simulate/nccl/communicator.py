"""One rank's end of an NCCL group: its queue of calls, and the GPU that it uses."""

from __future__ import annotations

import _thread
import collections
import functools
import os
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any
from urllib.parse import quote

import torch
import torch.distributed as dist

from ..._check.nccl_streams import GroupStreams
from .. import gpus, order
from .collectives import Job


def in_thread(function: Callable[[], None]) -> None:
    """`threading` does not list the thread, as it lists none of NCCL's."""
    _thread.start_new_thread(function, ())


class _GpuStreams:
    """The `Device` of `nccl_streams` that a simulated GPU is."""

    record, wait = staticmethod(order.record), staticmethod(order.wait)

    def __init__(self, index: int) -> None:
        self.current = functools.partial(order.current, index)
        self.new_stream = functools.partial(order.new_nccl_stream, index)


class Communicator:
    """Runs a group's collectives one after the other, and its sends and receives side by side."""

    def __init__(self, gloo: Any, store: Any) -> None:
        self.gloo = gloo
        self.accepted: set[object] = set()  # the kinds of call that have passed NCCL's rules
        self._streams: dict[int, GroupStreams] = {}  # by GPU
        self._store = store
        self._used: list[str] = []  # the GPUs of this rank's calls, in order of first use
        self._checked: set[tuple[int, int]] = set()
        self._queue: collections.deque[Job] = collections.deque()
        self._lock = threading.Lock()
        self._own: dict[str, collections.deque[Future[torch.Tensor]]]
        self._own = {"send": collections.deque(), "recv": collections.deque()}

    @property
    def is_idle(self) -> bool:
        return not self._queue

    def streams(self, gpu: int) -> GroupStreams:
        if gpu not in self._streams:
            self._streams[gpu] = GroupStreams(_GpuStreams(gpu))
        return self._streams[gpu]

    def enqueue(self, job: Job) -> None:
        with self._lock:
            self._queue.append(job)
            if len(self._queue) == 1:
                in_thread(self._drain)

    def _drain(self) -> None:
        while True:
            self._queue[0]()
            with self._lock:
                self._queue.popleft()
                if not self._queue:
                    return

    def post(self, kind: str, row: torch.Tensor, peer: int) -> Job:
        """Starts a "send" or a "recv", with no tag. Returns a function that waits for it."""
        if kind == "send":  # what follows it on a stream may run before the peer has come
            row = row.clone()
        if peer != self.gloo.rank():
            work = getattr(self.gloo, kind)([row], peer, 0)
            return lambda: work.wait()
        # gloo has no connection from a rank to itself.
        unmatched = self._own["recv" if kind == "send" else "send"]
        if not (handover := unmatched.popleft() if unmatched else None):
            handover = Future()
            self._own[kind].append(handover)
        if kind == "send":
            handover.set_result(row)
            return lambda: None
        return lambda: row.copy_(handover.result())

    def claim(self, place: int, peers: Iterable[int]) -> Job | None:
        """Tells the peers which GPU a call uses, if that is news.

        Returns a function for after the call, by when they have told theirs.
        """
        host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
        gpu = quote(f"{host}/{os.environ.get('GROUP_RANK')}/{gpus.visible()[place]}")
        if gpu not in self._used:
            self._used.append(gpu)
            self._store.set(f"simulated-gpus/{self.gloo.rank()}", " ".join(self._used))
        turn = self._used.index(gpu)
        new = [p for p in peers if p != self.gloo.rank() and (turn, p) not in self._checked]
        self._checked.update((turn, peer) for peer in new)
        return functools.partial(self._refuse_sharing, turn, place, new) if new else None

    def _refuse_sharing(self, turn: int, place: int, peers: list[int]) -> None:
        __tracebackhide__ = True
        for peer in peers:
            key = f"simulated-gpus/{peer}"
            theirs = self._store.get(key).decode().split() if self._store.check([key]) else []
            if theirs[: turn + 1][-1:] == [self._used[turn]]:
                raise dist.DistBackendError(
                    "NCCL error: invalid usage. Duplicate GPU detected : "
                    f"rank {self.gloo.rank()} and rank {peer} both on CUDA device cuda:{place}\n"
                    "Give each rank a GPU of its own with torch.cuda.set_device(local_rank), "
                    "before it makes any tensor."
                )
