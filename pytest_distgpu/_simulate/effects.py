"""What an operator that has run did on a GPU: its results, its accesses, and any sync."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._check.races import HOST
from . import accesses, memory, placement, streams
from .gpus import CPU, thread
from .memory import Memory, tensors_in
from .schemas import Operand, Operator


def record(
    operator: Operator, operands: Sequence[Operand], result: Any, place: int, firm: bool
) -> None:
    """Tags the results, and gives the reads and writes to the current stream."""
    __tracebackhide__ = True
    stream = HOST if place == CPU else streams.current(place).name
    watched, site = firm and operator.moves_data, accesses.Site(operator.name)
    for tensor, tag, argument, _ in operands:
        if tag and argument.written and (operator.may_resize or not tag.firm):
            tag = _after_write(tensor, tag, place, firm)
        if tag and watched and argument.read:
            own = HOST if tag.place == CPU else stream
            accesses.record(own, tensor, tag, argument.written, site)
    if place != CPU or not firm:
        results = [result] if isinstance(result, torch.Tensor) else tensors_in(result)
        if operator.name == "_pack_padded_sequence":
            results = results[:1]  # its batch sizes stay on the CPU
        for tensor in results:
            tag = None if tensor.is_meta else memory.tag(tensor, place, firm)
            if tag and watched and tag.recent is None:
                accesses.record_new(stream, tag, site)
    if place == CPU or not watched:
        return
    new = stream not in streams.differentiated and torch.is_grad_enabled()
    if new and any(operand[0].requires_grad for operand in operands):
        streams.differentiated.add(str(stream))
    if operator.syncs or (operator.indexes and _needs_the_host(operands)):
        streams.current(place).synchronize()


def _after_write(tensor: torch.Tensor, tag: Memory, place: int, firm: bool) -> Memory | None:
    """A write can grow a storage, and settles where one is that C++ made."""
    if tensor.layout != torch.strided:
        return tag
    storage: Any = tensor.untyped_storage()
    if firm and not tag.firm and tag.place != place:
        return memory.tag_storage(storage, place, firm=False)
    if firm and place != CPU and thread.arguments is not None:
        tag.firm = True  # as in one_hot(), which fills zeros from its argument
    if storage.nbytes() > tag.size:
        tag.resize(storage.nbytes())
    return tag


def _needs_the_host(operands: Sequence[Operand]) -> bool:
    """Indexing waits for the count of a mask, and for the copy of an index from the CPU."""
    indexes = [(tensor, tag) for tensor, tag, argument, _ in operands if argument.name == "indices"]
    fills = len(indexes) == 1 and operands[-1][2].name == "values" and operands[-1][1] is None
    return any(tag is None or (tensor.dtype == torch.bool and not fills) for tensor, tag in indexes)


def record_copy(
    operator: Operator, source: torch.Tensor, target: torch.Tensor, non_blocking: bool
) -> None:
    """Orders a copy as CUDA does."""
    __tracebackhide__ = True
    tags = memory.of(source), memory.of(target)
    if tags == (None, None) or any(tag and not tag.firm for tag in tags):
        return
    places = [CPU if tag is None else tag.place for tag in tags]
    if source.requires_grad and places[0] != places[1] and operator.name == "copy_":
        placement.keep_gradient_at(source, places[0])
    on_gpus = [streams.current(place) for place in places if place != CPU]
    crosses = len(on_gpus) == 1
    if len(set(places) - {CPU}) == 2:
        on_gpus[0].wait_stream(on_gpus[1])
    stream = on_gpus[0].name if on_gpus else HOST
    site = accesses.Site("to" if operator.name == "_to_copy" else operator.name)
    for tensor, tag, writes in zip((source, target), tags, (False, True), strict=True):
        if tag is not None:
            accesses.record(stream, tensor, tag, writes, site)
    if len(set(places) - {CPU}) == 2:
        on_gpus[1].wait_stream(on_gpus[0])
    elif crosses and not non_blocking and source.numel():
        on_gpus[0].synchronize()
    elif crosses and tags[1] is None:
        on_gpus[0].query()  # a copy to memory that is not pinned ends before it returns
