"""Keeps hypothesis on the same example in every rank."""

from __future__ import annotations

import functools
import hashlib
import sys
from typing import Any

import pytest

from .._errors import BadInput, PeerFailed
from .._messages import Vote, Votes
from . import context
from .context import Rank


class CannotShrink(BaseException):
    """Passes through hypothesis: peers are stuck in this example, so there can be no other."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(f"{error!r}")


def prepare(item: pytest.Function, rank: Rank) -> None:
    """Same seed and no database give the same examples, as long as all ranks see one outcome."""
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
    from hypothesis.errors import UnsatisfiedAssumption

    @functools.wraps(inner)
    def in_step(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        rank = context.require("a hypothesis example")
        try:
            inner(*args, **kwargs)
        except UnsatisfiedAssumption:
            _settle(rank.ask(Vote("rejected"), Votes), "rejected")
            raise
        except (Exception, pytest.fail.Exception) as error:
            if "stranded" in rank.ask(Vote("failed"), Votes).values:
                raise CannotShrink(error) from error
            raise
        _settle(rank.ask(Vote("passed"), Votes), "passed")

    return in_step


def _settle(votes: Votes, own: str) -> None:
    import hypothesis

    __tracebackhide__ = True
    if "stranded" in votes.values:
        raise CannotShrink(
            RuntimeError("this rank left an example while others were waiting in it")
        )
    if "failed" in votes.values or "ended" in votes.values:
        raise PeerFailed("this example failed on another rank")
    hypothesis.assume(own == "rejected" or "rejected" not in votes.values)
