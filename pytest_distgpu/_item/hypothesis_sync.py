"""Keeps hypothesis on the same example in every rank."""

from __future__ import annotations

import functools
import hashlib
import inspect
import sys
from typing import Any

import pytest

from .._core.errors import BadInput, PeerFailed
from .._core.messages import Vote, Votes
from .._rank import context
from .._rank.context import Rank


class CannotShrink(BaseException):
    """Ends the search for examples: a peer is stuck in this one, so no other can run."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(f"{error!r}")


def prepare(item: pytest.Function, rank: Rank) -> None:
    """Makes a hypothesis test draw the same examples on every rank.

    One seed and no database are enough for that, as long as all ranks see the same outcome of each
    example.
    """
    __tracebackhide__ = True
    if "hypothesis" not in sys.modules:
        return
    import hypothesis

    test = getattr(item.obj, "__func__", item.obj)
    if getattr(test, "_hypothesis_state_machine_class", None):
        raise BadInput(
            "a hypothesis state machine cannot run on ranks: draw a list of steps with @given"
        )
    if not hypothesis.is_hypothesis_test(test) or hasattr(test, "_distgpu_in_step"):
        return
    if test._hypothesis_internal_use_seed is None and hypothesis.core.global_force_seed is None:
        digest = hashlib.sha256(rank.start.seed.encode(errors="replace")).digest()
        test._hypothesis_internal_use_seed = int.from_bytes(digest[:8], "big")
    # Whatever depends on one rank's clock or files would part the ranks.
    test._hypothesis_internal_use_settings = hypothesis.settings(
        test._hypothesis_internal_use_settings,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check={
            *test._hypothesis_internal_use_settings.suppress_health_check,
            hypothesis.HealthCheck.too_slow,
        },
    )
    test.hypothesis.inner_test = _voting(test.hypothesis.inner_test)
    test._distgpu_in_step = True


def _voting(inner: Any) -> Any:
    @functools.wraps(inner)
    def in_step(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with _Example():
            return inner(*args, **kwargs)

    # pytest-asyncio and anyio wrap it after us, and only if it is still a coroutine function.
    @functools.wraps(inner)
    async def in_step_async(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with _Example():
            return await inner(*args, **kwargs)

    return in_step_async if inspect.iscoroutinefunction(inner) else in_step


class _Example:
    """A context manager around one example, at whose end the ranks agree on its outcome."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        __tracebackhide__ = True
        from hypothesis.errors import UnsatisfiedAssumption

        if error is None or isinstance(error, UnsatisfiedAssumption):
            own = "rejected" if error else "passed"
            _settle(_vote(own), own)
        elif isinstance(error, Exception | pytest.fail.Exception) and (
            _vote("failed") & {"stranded", "parted"}
        ):
            raise CannotShrink(error) from error


def _vote(outcome: str) -> set[str]:
    """The outcomes on all ranks, and "parted" if they did not draw the same values."""
    from hypothesis.control import current_build_context

    drawn = ascii(getattr(current_build_context().data, "choices", ()))
    vote = Vote(f"{outcome} {hashlib.sha256(drawn.encode()).hexdigest()}")
    votes = context.require("a hypothesis example").ask(vote, Votes)
    cast = [value.partition(" ") for value in votes.values]
    outcomes = {outcome for outcome, _, _ in cast}
    return outcomes | {"parted"} if len({digest for *_, digest in cast if digest}) > 1 else outcomes


def _settle(votes: set[str], own: str) -> None:
    import hypothesis

    __tracebackhide__ = True
    if "stranded" in votes:
        raise CannotShrink(
            RuntimeError("this rank left an example while others were waiting in it")
        )
    if votes & {"failed", "ended"}:
        error = PeerFailed("this example failed on another rank")
        if "parted" in votes:
            raise CannotShrink(error) from error
        raise error
    if "parted" in votes:
        raise CannotShrink(
            RuntimeError(
                "the ranks drew different values: every rank must make the same data.draw() "
                "calls, and give target() the same score"
            )
        )
    hypothesis.assume(own == "rejected" or "rejected" not in votes)
