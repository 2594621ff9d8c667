"""Whether two ranks' calls that must pair up agree."""

from __future__ import annotations

import math

from .log_format import NEW_GROUP, POINT_TO_POINT, Call, Entry


def is_empty(call: Call) -> bool:
    return all(0 in shape for shape in call.shapes)


def squeezed(call: Call) -> tuple[tuple[int, ...], ...]:
    # A scalar against a one-element tensor is the same data.
    return tuple(tuple(size for size in shape if size != 1) for shape in call.shapes)


def difference(one: Entry, other: Entry) -> str | None:
    """The field in which two calls that must pair up do not."""
    a, b = one.call, other.call
    if a.op != b.op and a.op not in POINT_TO_POINT:
        return "op"
    if a.op == NEW_GROUP:
        return "ranks" if _lists_clash(one, other) or _lists_clash(other, one) else None
    if a.sends:
        return _exchange_difference(one, other)
    if (a.dtype, a.shapes) != (b.dtype, b.shapes) and not (is_empty(a) and is_empty(b)):
        if a.dtype != b.dtype:
            return "dtype"
        if squeezed(a) != squeezed(b) and not _is_flattened_message(a, b):
            return "shape"
    if a.reduce_op and b.reduce_op and a.reduce_op != b.reduce_op:  # an old torch may not tell
        return "reduce op"
    if a.root != b.root:
        return "root"
    if any(x and y and x != y for x, y in zip(a.orders, b.orders, strict=False)):
        return "layout"
    return None


def _is_flattened_message(a: Call, b: Call) -> bool:
    """One end has a flat buffer for the same elements, and so no layout to disagree with."""
    if a.op not in POINT_TO_POINT or not len(a.shapes) == len(b.shapes) == 1:
        return False
    (one,), (other,) = squeezed(a), squeezed(b)
    return math.prod(one) == math.prod(other) and 1 in (len(one), len(other))


def _exchange_difference(one: Entry, other: Entry) -> str | None:
    """In an all-to-all, two ranks need agree only on what passes between them."""
    a, b = one.call, other.call
    if any(len(sizes) != len(a.members) for sizes in (a.sends, a.receives, b.sends, b.receives)):
        return None  # the backend refuses this itself
    i, j = a.members.index(one.rank), a.members.index(other.rank)
    if a.sends[j] != b.receives[i] or b.sends[i] != a.receives[j]:
        return "split sizes"
    return "dtype" if a.dtype != b.dtype and (a.sends[j] or b.sends[i]) else None


def _lists_clash(one: Entry, other: Entry) -> bool:
    """Whether two new_group() calls, which torch gives one name, disturb each other.

    Only ranks in their own list connect, and a group of one has nobody to connect to.
    """
    a, b = one.call.listed, other.call.listed
    connects = one.rank in a and len(a) > 1
    return connects and bool(b) and a != b and (other.rank in a or other.rank in b)


def is_transitive(call: Call) -> bool:
    """Whether a call that agrees with one member's agrees with those of all that came before."""
    return not call.sends and call.op not in ("scatter", "gather", NEW_GROUP)
