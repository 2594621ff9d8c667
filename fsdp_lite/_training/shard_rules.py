"""Decides what an operation on shards gives: the plain result, a warning or an error.

A use that a sound program can make too, such as `p.grad.topk(k)`, is *ambiguous*. It runs on the
flat shard, with a warning. A value that cannot be the plain one, such as `p / p.norm()`, has a
*flaw*, which passes to all that is computed from it. Writing it into the model is an error.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from . import shard_errors as errors
from . import watch
from .operations import Kind, Operation
from .tags import IN_MODEL, REDUCED, SAVED_KEY, SHARDS, TAG, Cut, Exchanges, Role, Tag, tag_of

_PLAIN = {int, float, bool, type(None)}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
_SHAPED_LIKE = {"to", "type_as", "view_as", "reshape_as", "expand_as"}  # read one argument only
_OVERWRITES = {"copy", "fill", "zero"}
_PAIRING = (Kind.ELEMENTWISE, Kind.RANDOM_FILL, Kind.SUM, Kind.PRODUCT, Kind.INDEX)


def tensors_among(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_among(value)


def in_model(tensor: torch.Tensor) -> bool:
    """Whether it is a parameter, a gradient or a view of one."""
    return any((tag := tag_of(t)) and tag.role in IN_MODEL for t in (tensor, tensor._base))


def common_cut(values: Sequence[Any]) -> Cut | None:
    """The cut of operands that are flawless shards of the same elements, or plain numbers.

    An elementwise operation on those needs no `Call`, which an optimizer would pay for many times.
    """
    cut = None
    for value in values:
        if type(value) in _PLAIN:
            continue
        tag = getattr(value, TAG, None)
        if tag is None or tag.flaw or tag.role not in SHARDS or (cut and cut.key != tag.cut.key):
            return None
        cut = cut or tag.cut
    return cut


class Call:
    """One operation and its operands. `check()` comes before it runs, and `tag_for()` after."""

    def __init__(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._name, self._kind = operation.name, operation.kind
        self._spelling = operation.name + "_" * operation.writes
        self._args, self._kwargs = args, kwargs
        values = args[:1] if self._name in _SHAPED_LIKE else (*args, *kwargs.values())
        self.tensors = list(tensors_among(values))
        out = kwargs.get("out")
        self.targets = self.tensors[:1] if operation.writes else list(tensors_among([out]))
        if self._name in ("max", "min") and len(self.tensors) - len(self.targets) > 1:
            self._kind = Kind.ELEMENTWISE
        self._shards: list[tuple[torch.Tensor, Tag]] = []
        self._held: list[Tag] = []
        self._reduced = [tag for v in values if isinstance(v, float) and (tag := tag_of(v))]
        self._flaw = ""
        # These take only a size from their first operand.
        unread = self._name in _OVERWRITES or self._name.endswith("_like")
        for position, tensor in enumerate(self.tensors):
            if not (tag := tag_of(tensor)):
                continue
            is_read = not (unread and position == 0) and not (tensor is out and position)
            if tag.role in SHARDS:
                self._shards.append((tensor, tag))
            if tag.role not in REDUCED:
                self._held.append(tag)
                self._flaw = self._flaw or (tag.flaw if is_read else "")
            elif is_read:
                self._reduced.append(tag)
        self._reduced.sort(key=lambda tag: tag.role is not Role.SUM)

    def check(self) -> None:
        """Refuses or warns, before anything is written."""
        __tracebackhide__ = True
        doubt = self._check_shards() if self._shards else ""
        if self._held and self._reduced and self._kind is not Kind.EXCHANGE:
            cut, role, *_ = self._reduced[0]
            if role is Role.SUM:
                self._flaw = doubt = errors.local_reduction(cut)
            elif self._shards:
                doubt = errors.sees_a_shard("a reduction such as max() or any()", cut)
        if self._flaw and any(map(in_model, self.targets)):
            raise RuntimeError(self._flaw)
        if doubt:
            errors.ambiguous(self._cut, doubt)

    def explain(self, error: Exception) -> None:
        """Raises a better error if that of the operation is likely the shard's doing."""
        __tracebackhide__ = True
        if not self._shards or type(error) not in (RuntimeError, IndexError, ValueError):
            return
        if self._kind in (Kind.ELEMENTWISE, Kind.RANDOM_FILL):
            shapes = {tensor.shape for tensor in self.tensors if tensor.dim()}
            about_shapes = len(shapes) > 1
        else:  # unlike an error of register_hook()
            about_shapes = self._kind is not Kind.EXCHANGE and (
                self._kind is not Kind.OTHER or hasattr(torch.ops.aten, self._spelling)
            )
        if about_shapes:
            message = f"{errors.needs_the_whole(self._what, self._cut)} On the shard: {error}"
            raise errors.ShapeError(message) from error

    def tag_for(self, result: torch.Tensor) -> Tag | None:
        """The tag of a tensor that the operation has made or written."""
        __tracebackhide__ = True
        if not self._held:
            return self._reduced[0] if self._reduced else None
        kind, cut = self._kind, self._cut
        if kind in (Kind.SUM, Kind.PRODUCT, Kind.EXTREME) and self._is_one_number(result):
            role = Role.EXTREME if kind is Kind.EXTREME else Role.SUM
            tag = Tag(cut, role, exchanges=Exchanges.count())
            if role is Role.SUM:
                watch.note_sum(tag)
            return tag
        if self._shards and not self.targets:
            if kind in (Kind.ELEMENTWISE, Kind.WHOLE) and result.shape == self._shards[0][0].shape:
                return Tag(cut, Role.DERIVED, self._flaw)
            flattens = kind is Kind.FLATTENING or (kind is Kind.RESHAPE and result.dim() == 1)
            if not (flattens or kind is Kind.INDEX):
                self._require_equal_cuts()
                errors.ambiguous(cut, errors.sees_a_shard(self._what, cut))
        return Tag(cut, Role.FLAT, self._flaw) if result.dim() else None

    @property
    def _cut(self) -> Cut:
        return (self._shards[0][1] if self._shards else self._held[0]).cut

    @property
    def _what(self) -> str:
        return "indexing" if self._kind is Kind.INDEX else f"{self._spelling}()"

    def _is_one_number(self, result: torch.Tensor) -> bool:
        return not result.dim() or all(tensor.dim() <= 1 for tensor in self.tensors)

    def _check_shards(self) -> str:
        """Raises for what no sound program does. Returns what is ambiguous, if anything."""
        __tracebackhide__ = True
        kind, (cut, role, *_) = self._kind, self._shards[0][1]
        if kind is Kind.EXCHANGE:
            if role in IN_MODEL and self._name in ("all_reduce", "broadcast"):
                self._require_other_group()
            return ""
        if self._name in _NORMS and role is Role.GRADIENT:
            raise RuntimeError(errors.GRADIENT_NORM)
        if len(self.tensors) > 1 and (kind in _PAIRING or self.targets):
            self._require_equal_cuts()
            if doubt := self._check_plain_operands():
                return doubt
        if kind is Kind.WHOLE:
            self._flaw = errors.needs_the_whole(self._what, cut)
        return errors.sees_a_shard(self._what, cut) if self._is_ambiguous() else ""

    def _is_ambiguous(self) -> bool:
        __tracebackhide__ = True
        if self._kind is Kind.RANDOM_FILL:  # ranks with one seed all draw the same numbers
            return self._shards[0][1].role is Role.PARAMETER
        if self._kind is Kind.INDEX:
            indexed, index = self._args[:2]
            if isinstance(index, slice):  # `buffer[a:b] = p` packs it, as for an all-gather
                return indexed is self._shards[0][0] and index != slice(None)
            return index is not ... and getattr(index, "dtype", None) is not torch.bool
        if self._kind is Kind.PRODUCT:
            return self._may_be_a_matrix_product()
        return self._kind is Kind.WHOLE or (self._kind is Kind.OTHER and bool(self.targets))

    def _may_be_a_matrix_product(self) -> bool:
        """On flat shards, `@` is a local dot product, which is what `p @ p.grad` may want."""
        __tracebackhide__ = True
        cut, other = self._cut, self._shards[-1][1].cut
        if len(cut.shape) < 2:
            return False
        if len(self._shards) < 2:
            return True
        if cut.shape[-1] == cut.shape[-2] and cut.name != other.name:
            raise RuntimeError(errors.needs_the_whole(f"a product with {other.name!r}", cut))
        return cut.shape[-1] == cut.shape[-2]

    def _require_equal_cuts(self) -> None:
        __tracebackhide__ = True
        cut = self._cut
        for _, tag in self._shards:
            if tag.cut.key != cut.key:
                raise RuntimeError(errors.different_shards(cut, tag.cut))

    def _check_plain_operands(self) -> str:
        __tracebackhide__ = True
        shard, cut = self._shards[0][0], self._cut
        for tensor in self.tensors:
            if tensor.shape == cut.shape != shard.shape and tensor.numel() > 1:
                if self._kind is Kind.ELEMENTWISE:
                    what = f"{self._what} with a tensor of its whole shape"
                    raise RuntimeError(errors.needs_the_whole(what, cut))
            elif getattr(tensor, SAVED_KEY, cut.key) != cut.key and not tag_of(tensor):
                self._flaw = errors.saved_elsewhere(cut)
                return self._flaw
        return ""

    def _require_other_group(self) -> None:
        __tracebackhide__ = True
        ranks = set(dist.get_process_group_ranks(self._kwargs.get("group") or dist.group.WORLD))
        if len(ranks.intersection(dist.get_process_group_ranks(self._cut.groups.shard))) > 1:
            raise RuntimeError(errors.mixes_shards(self._name, self._cut))
