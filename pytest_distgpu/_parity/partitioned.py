"""assert_partitioned. The ranks exchange a short text for each item, and all judge alike."""

from __future__ import annotations

import collections
import enum
import hashlib
import itertools
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import torch
import torch.distributed as dist

from . import exchange
from .report import name_ranks

__tracebackhide__ = True

_MOST_UNSIZED = 2_000_000  # an endless stream would otherwise fill the memory
_LONGEST_TEXT = 60
_SHOWN = 5  # items of each kind of fault


def assert_partitioned(
    items: Iterable[object],
    of: Iterable[object] | None = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Asserts that no item is held twice, on one rank or on two. Call it on each rank.

    Its own communication is left out of `record_collectives()` and of the last calls in a report.

    Args:
        items: This rank's items, such as a sampler, or a list or 1-D tensor of sample ids. An item
            is a number, a string, bytes, a path, or a tuple of these. With `of` it may also be a
            whole sample: any nest of those, tensors and arrays. Items are compared by value.
        of: All the items, the same on each rank. The ranks together must hold exactly these.
        group: The ranks that share out the items. The default is all of them.

    Raises:
        AssertionError: On every rank of the group, naming the first items that are repeated,
            missing or not in `of`, and the ranks that hold them.
    """
    ranks = exchange.members(group, "assert_partitioned")
    whole = None
    own: dict[str, Any]
    try:
        if of is not None:
            whole = _texts(of, "of", may_be_samples=True)
            _require_distinct(whole)
        own = {"items": _texts(items, "items", may_be_samples=of is not None)}
        own["of"] = None if whole is None else _digest("\n".join(sorted(whole)))
    except (TypeError, ValueError) as error:
        own = {"error": str(error), "is_type_error": isinstance(error, TypeError)}

    sent = dict(zip(ranks, exchange.gather(own, group), strict=True))
    for rank, message in sent.items():
        if "error" in message:
            kind = TypeError if message["is_type_error"] else ValueError
            raise kind(f"On rank {rank}, {message['error']}")
    for rank, message in sent.items():
        if message["of"] != sent[ranks[0]]["of"]:
            raise ValueError(
                f"Rank {ranks[0]} and rank {rank} gave different values for `of`. It must be all "
                "the items, on every rank."
            )
    held = {rank: message["items"] for rank, message in sent.items()}
    if whole is None and not any(held.values()):
        raise ValueError(
            "No rank has any item, so there is nothing to check. Was an iterator used up before?"
        )
    if faults := _faults(held, whole):
        counts = [len(texts) for texts in held.values()]
        summary = f"  the ranks hold {' + '.join(map(str, counts))} = {sum(counts)} items"
        if whole is not None:
            summary += f", and `of` has {len(whole)}"
        heading = f"the items are not partitioned among {name_ranks(ranks)}"
        # The first rank's words, since `of` may be a set that has another order on each.
        raise AssertionError(exchange.gather("\n".join([heading, *faults, summary]), group)[0])


def _faults(held: Mapping[int, list[str]], whole: list[str] | None) -> list[str]:
    """Returns the lines about repeated, missing and unexpected items."""
    holders: dict[str, list[int]] = {}
    for rank, texts in held.items():
        for text in texts:
            holders.setdefault(text, []).append(rank)

    def listed(texts: Sequence[str], fault: str) -> list[str]:
        if not texts:
            return []
        lines = [f"  {len(texts)} {'is' if len(texts) == 1 else 'are'} {fault}:"]
        lines += [f"    {text}{_where(holders.get(text, []))}" for text in texts[:_SHOWN]]
        if len(texts) > _SHOWN:
            lines.append(f"    and {len(texts) - _SHOWN} more")
        return lines

    lines = listed([text for text, ranks in holders.items() if len(ranks) > 1], "repeated")
    if whole is not None:
        known = set(whole)
        lines += listed([text for text in whole if text not in holders], "missing")
        lines += listed([text for text in holders if text not in known], "not in `of`")
    return lines


def _where(ranks: Sequence[int]) -> str:
    counts = collections.Counter(ranks)
    places = [f"{count} times on rank {rank}" for rank, count in counts.items() if count > 1]
    if once := [rank for rank, count in counts.items() if count == 1]:
        places.append(f"on {name_ranks(once)}")
    return f"  {', and '.join(places)}" if places else ""


def _require_distinct(whole: list[str]) -> None:
    for text, count in collections.Counter(whole).items():
        if count > 1:
            raise ValueError(
                f"`of` repeats {text}, so a rank that repeats it could not be told. Pass ids "
                "that differ, such as the samples' indexes."
            )


def _texts(values: Any, name: str, *, may_be_samples: bool) -> list[str]:
    """Returns a short text for each value, which is equal exactly for equal values."""
    if isinstance(values, torch.Tensor):
        values = values.tolist()
    try:
        iterator = iter(values)
    except TypeError:
        iterator = None
    if iterator is None or isinstance(values, (str, bytes)):
        raise TypeError(
            f"`{name}` must be a collection, such as a list or range(n), not "
            f"{type(values).__name__}."
        )
    limit = None if isinstance(values, Sized) else _MOST_UNSIZED
    texts = []
    for value in itertools.islice(iterator, limit):
        text = _text(value, may_be_samples)
        if len(text) > _LONGEST_TEXT:
            text = f"{text[:_LONGEST_TEXT]}... ({_digest(text)})"
        texts.append(text)
    if len(texts) == limit:
        raise ValueError(f"`{name}` has not ended after {limit} items. Use itertools.islice.")
    return texts


def _text(value: Any, may_be_samples: bool) -> str:
    if hasattr(value, "tolist"):  # a tensor, or an array or scalar of numpy's
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))  # as in Python, 1 == 1.0 == True
    if isinstance(value, (numbers.Number, str, bytes, enum.Enum, type(None))):
        return repr(value)
    if isinstance(value, tuple):
        return f"({', '.join(_text(part, may_be_samples) for part in value)})"
    if not isinstance(value, (list, Mapping)):
        raise TypeError(
            f"an item has the type {type(value).__name__}, which cannot be compared. Pass "
            "ids, such as numbers, strings or tuples of them."
        )
    # Two batches that share a sample would still be different items, and pass.
    if not may_be_samples:
        raise TypeError(
            "an item is a list, dict or tensor of several values, which may be a batch. If so, "
            "flatten the batches into their samples' ids. If it is one sample, also pass `of`."
        )
    if isinstance(value, list):
        return f"[{', '.join(_text(part, True) for part in value)}]"
    pairs = sorted(f"{_text(key, True)}: {_text(part, True)}" for key, part in value.items())
    return f"{{{', '.join(pairs)}}}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
