"""The errors and warnings for code that may take a shard for the whole tensor."""

from __future__ import annotations

import logging
import sys
import traceback

from . import watch
from .tags import Cut

GRADIENT_NORM = (
    "this is one rank's shard of a gradient, so its norm is not the gradient's. Use "
    "model.clip_grad_norm_(max_norm), which returns the total norm, or look inside "
    "FSDP.summon_full_params(model, with_grads=True)."
)

_warned: set[str] = set()  # lines of the user's code


class ShapeError(RuntimeError, IndexError, ValueError):
    """An operation does not fit a flat shard. Catching what torch raises for that catches this."""


def ambiguous(cut: Cut, message: str) -> None:
    """Reports a use of a shard that a sound program can make too: once for each line that does."""
    __tracebackhide__ = True
    if cut.strict:
        raise RuntimeError(message)
    where = next(
        (
            f"{frame.f_code.co_filename}:{line}"
            for frame, line in traceback.walk_stack(sys._getframe())
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("fsdp_lite", "torch")
        ),
        "fsdp_lite",
    )
    if where not in _warned:
        _warned.add(where)
        logging.getLogger("fsdp_lite").warning(
            f"{where}: {message} FSDP(..., strict_shards=True) makes this an error."
        )


def _way_out() -> str:
    if steps := watch.running():  # it holds the shards, whatever is summoned
        optimizer = type(steps[-1].optimizer).__name__
        return f"If {optimizer} needs whole tensors, use an elementwise optimizer or NO_SHARD."
    return "For the whole tensor, work inside `with FSDP.summon_full_params(model):` on every rank."


def sees_a_shard(what: str, cut: Cut) -> str:
    return (
        f"{what} sees only this rank's flat shard of {cut.name!r}, whose shape is {cut.shape}. "
        f"{_way_out()} For this rank's own elements, flatten() it first."
    )


def needs_the_whole(what: str, cut: Cut) -> str:
    return (
        f"{what} needs the whole of {cut.name!r}, of shape {cut.shape}, but outside forward FSDP "
        f"holds only this rank's flat shard of it. {_way_out()}"
    )


def different_shards(one: Cut, other: Cut) -> str:
    if one.shape != other.shape:
        return needs_the_whole(f"combining it with {other.name!r} of shape {other.shape}", one)
    names = " and ".join(dict.fromkeys([repr(one.name), repr(other.name)]))
    return (
        f"the two shards of {names} hold different elements. Two wrappings of "
        "a model line up only if their units, ranks, dtypes and frozen parameters are the same "
        "when they are wrapped, so wrap both alike and freeze afterwards. Or work inside "
        "FSDP.summon_full_params() of both."
    )


def saved_elsewhere(cut: Cut) -> str:
    return (
        f"this rank's shard of {cut.name!r} is combined with a saved shard of other elements. Let "
        "each rank load what it saved, or use save_checkpoint()."
    )


def local_reduction(cut: Cut) -> str:
    return (
        f"a sum, norm or other reduction of this rank's shard of {cut.name!r} is used as if it "
        f"were that of the whole tensor. All-reduce it first. {_way_out()}"
    )


def read_by_optimizer(optimizer: str, cut: Cut) -> str:
    return (
        f"{optimizer} reads a sum or norm of this rank's shard of {cut.name!r} as a number. If it "
        "takes that for the whole tensor's, it needs NO_SHARD. Otherwise, give it the attribute "
        "`supports_shards = True`."
    )


def mixes_shards(collective: str, cut: Cut) -> str:
    return (
        f"{collective}() would mix different shards of {cut.name!r}. Leave it out: FSDP keeps "
        "parameters and gradients in step itself."
    )
