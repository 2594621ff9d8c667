"""Tells ranks that are about to make different collectives which unit or call each is at.

A backend aborts or hangs on collectives that do not match, so the ranks must find out before.
Each predicts the next step from the last two, and all predict alike. A step that was predicted,
as in ordinary training, costs nothing. Any other is first compared through the group's store.

A rank that has gone on elsewhere cannot take part in that, so a thread reports how far it has come.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from .. import _collectives
from .._collectives import Pending
from .groups import Groups

SAME_UNITS = (
    "Every rank must run the same FSDP units in the same order. Put a branch that differs "
    "between ranks inside one unit."
)

_SAME_WRITES = (
    "Every rank must make the same writes to parameters and gradients. Write on one rank inside "
    "FSDP.summon_full_params(model), or to a rank's own elements through fsdp_lite.local_shard()."
)
_ANY_OPERATION = "an operation on a whole parameter"

_PATIENCE = 3.0  # seconds, after which a rank goes on into the collective
_STALLED = 0.2  # seconds with no new collective, after which a rank says how far it has come
_orders: weakref.WeakKeyDictionary[dist.ProcessGroup, Order] = weakref.WeakKeyDictionary()
_is_stepping = _is_step_checked = False


class Step(NamedTuple):
    """One exchange of a group."""

    key: str  # equal on ranks that agree
    doing: str  # completes "this rank ..."
    call: str = ""  # the method of the wrapper that makes it, if it is not forward or backward
    contrast: str = ""  # its own wording of "this rank ... while another rank"
    routine: bool = True  # may be predicted

    def after(self, writes: int) -> Step:
        """This step, for ranks that must also agree on how many writes came before it."""
        return self._replace(key=f"{self.key}\t{writes}") if writes else self


def tensor_step(operator: str, name: str, more: int = 0, *, routine: bool = False) -> Step:
    """The exchange of an operator on the parameter of that name, and on `more` others.

    A step that is taken as predicted is not compared. So only what training repeats is routine,
    and a rank that logs a norm alone is told so, whatever came before.
    """
    doing = f"computes {operator}() of {name!r}"
    key = f"{operator} {name} {more}"
    return Step(key, doing, _ANY_OPERATION, routine=routine or _is_stepping)


def set_stepping(is_stepping: bool, *, is_checked: bool = False) -> None:
    """Notes whether an optimizer's step is running, and whether it can do without `dispatch`."""
    global _is_stepping, _is_step_checked
    _is_stepping, _is_step_checked = is_stepping, is_checked


def is_step_checked() -> bool:
    return _is_step_checked


def join(groups: Groups, device: torch.device, number: int = 0) -> int:
    """Starts to follow the groups' steps. Returns the highest of the ranks' numbers."""
    highest = torch.tensor([number, secrets.randbits(62)], device=device)
    groups.all_reduce(highest, dist.ReduceOp.MAX)
    number, nonce = highest.tolist()  # which keeps out what an earlier job left in the store
    for group in groups.both:
        if group not in _orders:
            _orders[group] = Order(group, nonce)
    return int(number)


def start(group: dist.ProcessGroup, step: Step, launch: Callable[[], Pending]) -> Pending:
    """Launches the exchange, unless another member is found to be at a different one."""
    pending = _orders[group].start(step, launch)
    return Pending([_Wait(step, pending)], pending.wait)


def all_reduce(
    groups: Iterable[dist.ProcessGroup], step: Step, tensor: torch.Tensor, op: Any
) -> None:
    """Reduces in place over one group after another, and waits."""
    for group in groups:
        start(group, step, functools.partial(_collectives.all_reduce, tensor, group, op)).wait()


def broadcast(groups: Groups, step: Step, tensor: torch.Tensor, index: int = 0) -> None:
    """Overwrites a contiguous tensor with that of the rank whose `Groups.index` is given."""
    replica, shard = divmod(index, groups.shard_count)
    for group, source in ((groups.shard, shard), (groups.replicate, replica)):
        if group is not None:
            start(
                group, step, functools.partial(_collectives.broadcast, tensor, source, group)
            ).wait()


def exchange(group: dist.ProcessGroup, offer: str, *, waits: bool) -> list[str]:
    """Gives the other members a text. With `waits`, returns that of each member."""
    return _orders[group].exchange(offer, waits)


def any_refuses(group: dist.ProcessGroup, refuses: bool) -> bool:
    """Whether this or another member is about to raise an error. The others need not ask."""
    return _orders[group].any_refuses(refuses)


class _Wait(NamedTuple):
    step: Step
    pending: Pending

    def wait(self) -> torch.Tensor:
        try:
            return self.pending.wait()
        except RuntimeError as error:
            error.args = (
                f"{error}\nThis rank {self.step.doing}. If no other rank failed first, the ranks "
                f"have parted ways. {_advice(self.step.call)}",
            )
            raise


class _Progress(NamedTuple):
    """How far a rank has come."""

    position: int  # the steps that it has begun
    unchecked_start: int  # of the latest run of steps that it took as predicted
    unchecked_stop: int
    group_calls: int  # calls on the group since its last step
    world_calls: int


class Order:
    """The steps of one process group."""

    def __init__(self, group: dist.ProcessGroup, nonce: int) -> None:
        store = dist.distributed_c10d._get_process_group_store(group)
        self._store: Any = dist.PrefixStore(f"fsdp_lite/{nonce}", store)  # type: ignore[attr-defined]
        self._members = dist.get_process_group_ranks(group)
        self._index = group.rank()
        self._position = 0
        self._context = ("", "")
        self._successors: dict[tuple[str, str], Step] = {}
        self._unchecked = range(0)  # the latest run of positions that were passed as predicted
        self._compared: int | None = None  # the last position that has keys in the store
        self._polls = 0
        self._all_poll = True  # until one poll has gone unanswered
        self._warned: set[str] = set()
        self._exchanges = 0
        self._groups = [weakref.ref(group), weakref.ref(dist.distributed_c10d._get_default_group())]
        self._calls_at_step = self._calls()  # as they were just after the last step began
        _start_reporter(self)

    def start(self, step: Step, launch: Callable[[], Pending]) -> Pending:
        position, predicted = self._position, self._successors.get(self._context)
        self._position += 1
        if step.routine and predicted is not None and predicted.key == step.key:
            first = self._unchecked.start if self._unchecked.stop == position else position
            self._unchecked = range(first, position + 1)
            pending = launch()
        else:
            pending = self._compare(position, step, predicted, launch)
        if step.routine:
            self._successors[self._context] = step
            self._context = self._context[1], step.key
        self._calls_at_step = self._calls()
        return pending

    def exchange(self, offer: str, waits: bool) -> list[str]:
        self._exchanges += 1
        keys = [f"offer/{self._exchanges}/{index}" for index in range(len(self._members))]
        if not waits:
            with contextlib.suppress(RuntimeError):  # the store's host may have finished already
                self._store.set(keys[self._index], offer)
            return []
        self._store.set(keys[self._index], offer)
        if not self._await(keys, self._store.timeout.total_seconds()):
            raise RuntimeError(f"another rank has not come. {_advice('optimizer.step()')}")
        return [self._store.get(key).decode() for key in keys]

    def any_refuses(self, refuses: bool) -> bool:
        store, key, self._polls = self._store, f"poll/{self._polls}", self._polls + 1
        if refuses:
            store.set(key, "refused")
        elif store.add(f"{key}/count", 1) == len(self._members):
            store.set(key, "agreed")
        if not self._await([key], _PATIENCE if self._all_poll else 0):
            self._all_poll = False
            return False
        return bool(store.get(key) == b"refused")

    def _await(self, keys: list[str], seconds: float) -> bool:
        """Whether the keys appear in time. It polls, so that the reporter can use the store."""
        pauses = _pauses()
        while not self._store.check(keys):
            if next(pauses) >= seconds:
                return False
        return True

    def progress(self) -> _Progress:
        since = [now - then for now, then in zip(self._calls(), self._calls_at_step, strict=True)]
        return _Progress(self._position, self._unchecked.start, self._unchecked.stop, *since)

    def has_group(self) -> bool:
        return self._groups[0]() in dist.distributed_c10d._world.pg_map

    def publish(self, progress: _Progress) -> None:
        self._store.set(f"progress/{self._index}", " ".join(map(str, progress)))

    def _calls(self) -> list[int]:
        """How many calls this rank has begun on the group and on the world, FSDP's or not."""
        counts = []
        for reference in self._groups:
            group: Any = reference()
            try:
                counts.append(0 if group is None else group._get_sequence_number_for_group())
            except RuntimeError:  # only gloo, NCCL and UCC count: see c10d's ProcessGroup.hpp
                counts.append(0)
        return counts

    def _compare(
        self, position: int, step: Step, predicted: Step | None, launch: Callable[[], Pending]
    ) -> Pending:
        """Launches the exchange once all members are at it, or after `_PATIENCE`."""
        store, own = self._store, _entry(self._members[self._index], step)
        first = store.compare_set(f"{position}/first", "", own).decode()
        earlier, self._compared = self._compared, position
        if first.split("\n")[1] != step.key:
            store.set(f"{position}/end", own)
            _raise(step, first)
        if store.add(f"{position}/count", 1) == len(self._members):
            store.set(f"{position}/end", "agreed")
            for key in ("first", "count", "end") if earlier is not None else ():
                store.delete_key(f"{earlier}/{key}")
            return launch()
        here, pending = self.progress(), None
        for waited in _pauses():
            if store.check([f"{position}/end"]):
                break
            if waited > _STALLED and (found := self._strayed(here, step, predicted, waited)):
                store.set(f"{position}/end", found)
            elif waited > _PATIENCE:
                if pending is None:
                    self._warn(step, predicted)
                    pending = launch()  # it fails if a rank has exited, which the store cannot tell
                if not step.call or pending.is_done():
                    return pending
        if (end := store.get(f"{position}/end").decode()) != "agreed":
            _raise(step, end)
        return pending or launch()

    def _strayed(self, here: _Progress, step: Step, predicted: Step | None, waited: float) -> str:
        """The entry of the next member, if it has gone on without this step.

        If some members have, one of those that wait is next to one of them.
        """
        neighbour = (self._index + 1) % len(self._members)
        if not self._store.check([f"progress/{neighbour}"]):
            return ""
        there = _Progress(*map(int, self._store.get(f"progress/{neighbour}").split()))
        position = here.position - 1
        if predicted and there.unchecked_start <= position < there.unchecked_stop:
            return _entry(self._members[neighbour], predicted)
        is_ahead = there.group_calls > here.group_calls or there.world_calls > here.world_calls
        # Not at once: gloo counts messages too, so a rank that is on its way can seem ahead.
        if step.call and there.position == position and is_ahead and waited > _PATIENCE:
            return _entry(self._members[neighbour], Step("", "has gone on to another collective"))
        return ""

    def _warn(self, step: Step, predicted: Step | None) -> None:
        if (step.call or predicted) and step.doing not in self._warned:
            self._warned.add(step.doing)
            logging.getLogger("fsdp_lite").warning(
                f"Rank {self._members[self._index]} {step.doing}, and is still waiting for other "
                f"ranks to do so. {_advice(step.call)}"
            )


def _pauses() -> Iterator[float]:
    """Yields the seconds that it has slept, with a longer pause each time."""
    waited, pause = 0.0, 5e-5
    while True:
        yield waited
        time.sleep(pause)
        waited, pause = waited + pause, min(1.5 * pause, 0.05)


def _start_reporter(order: Order) -> None:
    stop = threading.Event()
    arguments = weakref.ref(order), stop
    thread = threading.Thread(target=_report, args=arguments, name="fsdp_lite", daemon=True)
    thread.start()
    # A daemon thread that returns from torch's C++ while Python shuts down aborts the process.
    atexit.register(thread.join, _PATIENCE)
    atexit.register(stop.set)


def _report(reference: weakref.ref[Order], stop: threading.Event) -> None:
    """Publishes the progress of a rank whenever it stands still, as it does in a collective."""
    seen, published = None, None
    while not stop.wait(_STALLED) and (order := reference()):
        now = order.progress()
        if now == seen != published and order.has_group():
            published = now
            with contextlib.suppress(RuntimeError):  # the store goes with the rank that hosts it
                order.publish(now)
        seen = now
        del order


def _entry(rank: int, step: Step) -> str:
    return "\n".join([str(rank), step.key, step.call, step.doing])


def _advice(call: str) -> str:
    if call == _ANY_OPERATION:
        return (
            "It needs the other ranks' shards, so every rank must compute it, even if only one "
            "uses the result. One rank can work alone inside FSDP.summon_full_params(model), "
            "which all enter, or on its own elements, fsdp_lite.local_shard(tensor)."
        )
    if call:
        return f"Every rank must call {call}, even if only one uses the result."
    return SAME_UNITS


def _raise(step: Step, entry: str) -> NoReturn:
    rank, key, call, doing = entry.split("\n", 3)
    (own_step, own_writes, *_), (other_step, other_writes, *_) = (
        f"{text}\t".split("\t") for text in (step.key, key)
    )
    if own_step == other_step:
        if own_writes == other_writes:
            raise RuntimeError(
                f"this rank and rank {rank} gather one unit, and only one of them does so to begin "
                f"a forward. {SAME_UNITS}"
            )
        raise RuntimeError(
            f"this rank {step.doing}, to which it has made {own_writes or 0} write(s), while rank "
            f"{rank} has made {other_writes or 0}. {_SAME_WRITES}"
        )
    contrast = step.contrast or f"this rank {step.doing} while another rank"
    raise RuntimeError(f"{contrast} {doing} (rank {rank}). {_advice(step.call or call)}")
