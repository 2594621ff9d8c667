"""Sets of ranks: those at work on a job, those kept from the last, and those made for the next."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections import deque
from collections.abc import Sequence

from .._core import limits
from .._core.environment import ProcessEnv
from .._core.messages import Connect, Connected, PhaseDone, Release
from . import ports
from .template.templates import Source

_MOST_SPARES = 16  # ranks
_FREE_DESCRIPTORS = 64  # that spares leave to pytest and its tests
_CONNECTING = 2.0  # seconds


class RankPool:
    """Ranks that were started together, and what they share."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.origin = _origin(sources)
        self.kind: object = None  # jobs of the same kind can reuse them
        self.keep = False  # for the next job
        self.has_group = False
        self.connecting = False
        with contextlib.ExitStack() as stack:
            for template in {source.template for source in sources}:
                stack.callback(template.sweep)
            self.port = stack.enter_context(ports.reserve("127.0.0.1"))  # MASTER_PORT
            self.directory = tempfile.mkdtemp(dir=sources[0].template.directory)
            stack.callback(shutil.rmtree, self.directory, ignore_errors=True)
            self.processes = []
            for source in sources:
                self.processes.append(source.template.fork(source.hash_seed))
                stack.callback(source.template.discard, self.processes[-1])
            self.close = stack.pop_all().close

    @property
    def alive(self) -> bool:
        return all(process.template.alive and process.code is None for process in self.processes)

    def connect(self, process_env: ProcessEnv, timeout: float) -> None:
        """Has the ranks connect to each other, ahead of the job whose group will need that."""
        self.connecting = True
        size, store = len(self.processes), f"{self.directory}/early-store"
        for rank, process in enumerate(self.processes):
            process.control.send(Connect(rank, size, store, process_env, timeout))

    def await_connection(self) -> bool:
        """Whether all ranks are connected. One that is not would leave the others waiting."""
        with contextlib.suppress(EOFError):
            answers = (process.control.receive(_CONNECTING) for process in self.processes)
            return all(isinstance(answer, Connected) for answer in answers)
        return False


class Pools:
    """Gives each job its ranks: kept ones, else spare ones, else new ones."""

    def __init__(self) -> None:
        self.kept: RankPool | None = None
        self._spares: deque[RankPool] = deque()

    def take(
        self, sources: Sequence[Source], kind: object, reuse: bool, wants_group: bool
    ) -> RankPool:
        kept, origin = self.kept, _origin(sources)
        fits = kept and reuse and (kept.origin, kept.kind) == (origin, kind)
        if kept and fits and kept.alive and (wants_group or not kept.has_group):
            self.kept, kept.keep = None, False
            return kept
        self.dismiss()
        pool = self._spare(origin, wants_group) or RankPool(sources)
        pool.kind = kind
        return pool

    def give_back(self, pool: RankPool) -> None:
        if pool.keep:
            self.kept = pool
        else:
            pool.close()

    def stock(self, sources: Sequence[Source], size: int) -> list[RankPool]:
        """Has ranks forked for a next job of `size`, which is taken to load what this one did.

        They wait, and know nothing of any test. Returns the pools that it added.
        """
        # Connecting can take longer than a short test, so a row of like jobs has two in store.
        depth = 2 if size == len(sources) else 1
        if len(set(sources)) == 1:
            sources = [sources[0]] * size
        if not 0 < size <= len(sources) or any(source.spawns for source in sources):
            return []
        sources = sources[:size]
        if self._spares and self._spares[0].origin != _origin(sources):
            self._discard_spares()
        count = min(depth, _MOST_SPARES // size)
        added = []
        with contextlib.suppress(OSError):  # the next job's trouble is not this one's
            while len(self._spares) < count and limits.can_open(4 * size + _FREE_DESCRIPTORS):
                added.append(RankPool(sources))
                self._spares.append(added[-1])
        return added

    def dismiss(self) -> None:
        """Ends the ranks that were kept."""
        if pool := self.kept:
            self.kept = None
            living = [process for process in pool.processes if not process.control.ended]
            for process in living:
                process.control.send(Release())
            for process in living:  # NCCL wants its communicators closed
                with contextlib.suppress(EOFError):
                    while not isinstance(process.control.receive(5), PhaseDone | None):
                        pass
            pool.close()

    def close(self) -> None:
        self.dismiss()
        self._discard_spares()

    def _spare(self, origin: object, wants_group: bool) -> RankPool | None:
        if self._spares:
            pool = self._spares[0]
            # A test with no group of ours may count its threads, or fork.
            fits = pool.origin == origin and (wants_group or not pool.connecting)
            if fits and pool.alive and (not pool.connecting or pool.await_connection()):
                return self._spares.popleft()
        self._discard_spares()
        return None

    def _discard_spares(self) -> None:
        while self._spares:
            self._spares.pop().close()


def _origin(sources: Sequence[Source]) -> object:
    """Identifies the templates' state: a rank lacks what they loaded after it was forked."""
    return [(source, len(source.template.loaded)) for source in sources]
