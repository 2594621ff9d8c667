"""Tells ranks that are about to make different collectives which unit or call each is at.

A backend aborts or hangs on collectives that do not match, so the ranks must find out before.
Each predicts the next step from the last two, and all predict alike. A step that was predicted,
as in ordinary training, costs nothing. Any other is first compared through the group's store.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist

from .._collectives import Pending

SAME_UNITS = (
    "Every rank must run the same FSDP units in the same order. Put a branch that differs "
    "between ranks inside one unit."
)

_PATIENCE = 3.0  # seconds, after which a rank leaves the waiting to the collective itself
_BLOCKED = 0.2  # seconds in one collective, after which a rank says how far it has come
_orders: weakref.WeakKeyDictionary[dist.ProcessGroup, Order] = weakref.WeakKeyDictionary()


class Step(NamedTuple):
    """One exchange of a group."""

    key: str  # equal on ranks that agree
    doing: str  # completes "this rank ..."
    call: str = ""  # the method of the wrapper that makes it, if it is not forward or backward
    contrast: str = ""  # its own wording of "this rank ... while another rank"
    routine: bool = True  # may be predicted


def join(group: dist.ProcessGroup, nonce: int) -> None:
    """`nonce`, the same on all members, keeps out what an earlier job left in the store."""
    if group not in _orders:
        _orders[group] = Order(group, nonce)


def start(group: dist.ProcessGroup, step: Step, launch: Callable[[], Pending]) -> Pending:
    """Launches the exchange, unless another member is found to be at a different one."""
    order = _orders[group]
    order.agree(step)
    pending = launch()
    return Pending([_Wait(order, step, pending)], pending.wait)


def any_refuses(group: dist.ProcessGroup, refuses: bool) -> bool:
    """Whether this or another member is about to raise an error. The others need not ask."""
    return _orders[group].any_refuses(refuses)


class _Wait(NamedTuple):
    order: Order
    step: Step
    pending: Pending

    def wait(self) -> torch.Tensor:
        self.order.waiting = self
        try:
            return self.pending.wait()
        except RuntimeError as error:
            error.args = (
                f"{error}\nThis rank {self.step.doing}. If no other rank failed first, the ranks "
                f"have parted ways. {_advice(self.step.call)}",
            )
            raise
        finally:
            self.order.waiting = None


class Order:
    """The steps of one process group."""

    def __init__(self, group: dist.ProcessGroup, nonce: int) -> None:
        store = dist.distributed_c10d._get_process_group_store(group)
        self._store = dist.PrefixStore(f"fsdp_lite/{nonce}", store)  # type: ignore[attr-defined]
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
        self._reporter: threading.Thread | None = None
        self.waiting: object = None

    def agree(self, step: Step) -> None:
        position, self._position = self._position, self._position + 1
        predicted = self._successors.get(self._context)
        if step.routine and predicted is not None and predicted.key == step.key:
            first = self._unchecked.start if self._unchecked.stop == position else position
            self._unchecked = range(first, position + 1)
            if self._reporter is None:
                self._reporter = threading.Thread(
                    target=_report, args=(weakref.ref(self),), name="fsdp_lite", daemon=True
                )
                self._reporter.start()
        else:
            self._compare(position, step, predicted)
        if step.routine:
            self._successors[self._context] = step
            self._context = self._context[1], step.key

    def any_refuses(self, refuses: bool) -> bool:
        store, key, self._polls = self._store, f"poll/{self._polls}", self._polls + 1
        if refuses:
            store.set(key, "refused")
        elif store.add(f"{key}/count", 1) == len(self._members):
            store.set(key, "agreed")
        for waited in _pauses():
            if store.check([key]):
                break
            if waited > _PATIENCE or not self._all_poll:
                self._all_poll = False
                return False
        return bool(store.get(key) == b"refused")

    def publish(self) -> None:
        self._store.set(f"passed/{self._index}", f"{self._unchecked.start} {self._unchecked.stop}")

    def _compare(self, position: int, step: Step, predicted: Step | None) -> None:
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
            return
        # If some members went on as predicted, one of those that did not is next to one that did.
        neighbour = (self._index + 1) % len(self._members)
        for waited in _pauses():
            if store.check([f"{position}/end"]):
                break
            if predicted and waited > _BLOCKED and position in self._passed_by(neighbour):
                store.set(f"{position}/end", _entry(self._members[neighbour], predicted))
            elif waited > _PATIENCE:
                if (step.call or predicted) and step.doing not in self._warned:
                    self._warned.add(step.doing)
                    logging.getLogger("fsdp_lite").warning(
                        f"Rank {self._members[self._index]} {step.doing}, and is still waiting "
                        f"for other ranks to do so. {_advice(step.call)}"
                    )
                return
        if (end := store.get(f"{position}/end").decode()) != "agreed":
            _raise(step, end)

    def _passed_by(self, member: int) -> range:
        key = f"passed/{member}"
        return (
            range(*map(int, self._store.get(key).split())) if self._store.check([key]) else range(0)
        )


def _pauses() -> Iterator[float]:
    """Yields the seconds that it has slept, with a longer pause each time."""
    waited, pause = 0.0, 5e-5
    while True:
        yield waited
        time.sleep(pause)
        waited, pause = waited + pause, min(1.5 * pause, 0.05)


def _report(reference: weakref.ref[Order]) -> None:
    """Speaks for a rank that is blocked in a collective, and so cannot."""
    seen, published = None, None
    while order := reference():
        now = None if order.waiting is None else order._position
        if now is not None and now == seen != published:
            published = now
            with contextlib.suppress(RuntimeError):  # the store goes with the rank that hosts it
                order.publish()
        seen = now
        del order
        time.sleep(_BLOCKED)


def _entry(rank: int, step: Step) -> str:
    return "\n".join([str(rank), step.key, step.call, step.doing])


def _advice(call: str) -> str:
    if call:
        return f"Every rank must call {call}, even if only one uses the result."
    return SAME_UNITS


def _raise(step: Step, entry: str) -> NoReturn:
    rank, _, call, doing = entry.split("\n", 3)
    contrast = step.contrast or f"this rank {step.doing} while another rank"
    raise RuntimeError(f"{contrast} {doing} (rank {rank}). {_advice(step.call or call)}")
