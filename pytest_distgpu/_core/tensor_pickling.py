"""Pickles tensors and NumPy's arrays whole: with their gradients, and sharing what they shared.

torch's own pickles drop `.grad` and hooks, and give each view its own copy of the storage. Here
each storage or array is a *piece* of memory, known by its address. Pieces that overlap travel as
one *block*, beside the pickle, and arrive as views of one storage.
"""

from __future__ import annotations

import ctypes
import pickle
import sys
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from . import large_values, torch_private

if TYPE_CHECKING:
    import torch

Reduced = tuple[Any, ...]  # as `__reduce__` returns it
Position = tuple[int, int]  # of a piece: the number of its block, and its offset in that
Attribute = tuple[object, str, object]  # an owner, a name and a value
_ALIGNMENT = 16  # bytes of the largest element. Each piece keeps its alignment to that.


class _Extent(NamedTuple):
    start: int
    end: int


class TensorReducer:
    """Reduces the storages and arrays of a series of pickles, and notes what torch leaves out."""

    def __init__(self) -> None:
        self._pieces: list[_Extent] = []  # their owners live on in the pickler's memo
        self._placed = 0
        self._blocks: list[_Extent] = []
        self.leaves: set[int] = set()  # the ids of tensors
        self._computed: list[torch.Tensor] = []
        self._optimizers: set[int] = set()
        self.dropped: list[Attribute] = []  # for the caller to send, and to set again

    def reduce(self, value: Any) -> Reduced | None:
        """How to pickle `value`, or None for the usual way."""
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        kind = type(value)
        if numpy and kind is numpy.ndarray and value.nbytes and not value.dtype.hasobject:
            return self._reduce_array(value)
        if not torch:
            return None
        if kind is torch.TypedStorage:
            return torch_private.typed_storage, (torch_private.untyped_storage(value), value.dtype)
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            return _storage, (Blocks, self._add(value.data_ptr(), value.nbytes()), value.nbytes())
        if kind is torch.UntypedStorage:
            return _on_device, (value.cpu(), str(value.device))
        if issubclass(kind, torch.Tensor):
            self._note_tensor(value)
        elif getattr(kind, "__getstate__", None) is torch.optim.Optimizer.__getstate__:
            # That drops hooks, and the wrapper of step() by which a scheduler counts.
            self._optimizers.add(id(value))
            self.dropped += [(value, name, part) for name, part in vars(value).items()]
        elif kind is weakref.ref and id(value()) in self._optimizers:
            return weakref.ref, (value(),)
        return None

    def take_memory(self) -> tuple[list[memoryview], list[Position]]:
        """Returns the blocks and the positions of the pieces that are new since the last call."""
        pieces, self._placed = self._pieces[self._placed :], len(self._pieces)
        sent = len(self._blocks)
        positions: list[Position] = [(0, 0)] * len(pieces)
        for index, piece in sorted(enumerate(pieces), key=lambda pair: pair[1]):
            number = self._sent_block(piece, sent)
            if number is None:
                if len(self._blocks) == sent or piece.start >= self._blocks[-1].end:
                    self._blocks.append(_Extent(piece.start - piece.start % _ALIGNMENT, piece.end))
                start, end = self._blocks.pop()
                self._blocks.append(_Extent(start, max(end, piece.end)))
                number = len(self._blocks) - 1
            positions[index] = number, piece.start - self._blocks[number].start
        return [memory_at(start, end - start) for start, end in self._blocks[sent:]], positions

    def take_cut_off(self) -> list[torch.Tensor]:
        """Returns the tensors whose gradients would have reached another tensor that was sent."""
        cut = {id(t): t for t in self._computed if not self.leaves.isdisjoint(_leaves_of(t))}
        self._computed = [tensor for tensor in self._computed if id(tensor) not in cut]
        return list(cut.values())

    def _sent_block(self, piece: _Extent, sent: int) -> int | None:
        for number, block in enumerate(self._blocks[:sent]):
            if block.start <= piece.start < piece.end <= block.end:
                return number
            if max(block.start + _ALIGNMENT, piece.start) < min(block.end, piece.end):
                raise pickle.PicklingError("the ranks already have a part of its memory")
        return None

    def _add(self, start: int, size: int) -> int:
        self._pieces.append(_Extent(start, start + size))
        return len(self._pieces) - 1

    def _reduce_array(self, array: Any) -> Reduced:
        reach = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
        before = -sum(step for step in reach if step < 0)
        piece = self._add(array.ctypes.data - before, sum(map(abs, reach)) + array.itemsize)
        layout = array.shape, array.dtype, array.strides, array.flags.writeable
        return _array, (Blocks, piece, before, *layout)

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        for hook in torch_private.tensor_hooks(tensor):
            name = getattr(hook, "__qualname__", repr(hook))
            raise pickle.PicklingError(f"its hook {name} cannot be sent")
        if tensor.is_leaf:
            self.leaves.add(id(tensor))
        else:
            self._computed.append(tensor)
        if (tensor.is_leaf or tensor.retains_grad) and tensor.grad is not None:
            self.dropped.append((tensor, "grad", tensor.grad))


class Blocks:
    """The memory that has arrived. In a pickle, this class stands for the reader's instance."""

    def __init__(self) -> None:
        self._blocks: list[torch.UntypedStorage] = []
        self._positions: list[Position] = []

    def add(self, blocks: Sequence[bytes | large_values.Stored], pieces: list[Position]) -> None:
        self._positions += pieces
        for block in blocks:
            import torch

            # A copy: a storage that maps a file cannot be resized, which FSDP and `out=` do.
            storage = torch.UntypedStorage(len(block))
            large_values.read(block, memory_at(storage.data_ptr(), len(block)))
            self._blocks.append(storage)

    def find(self, piece: int) -> tuple[torch.UntypedStorage, int]:
        """The block of a piece, and its offset in that."""
        number, offset = self._positions[piece]
        return self._blocks[number], offset


def _storage(blocks: Blocks, piece: int, size: int) -> object:
    import torch

    block, offset = blocks.find(piece)
    if size != block.nbytes():
        block = block[offset : offset + size]
    return torch_private.typed_storage(block, torch.uint8)  # as torch's own pickles give it


def _array(blocks: Blocks, piece: int, before: int, *layout: Any) -> object:
    import numpy
    import torch

    shape, dtype, strides, writeable = layout
    block, offset = blocks.find(piece)
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(block).numpy()
    array = numpy.ndarray(shape, dtype, memory, offset + before, strides)
    array.flags.writeable = writeable
    return array


def refuse_backward(gradient: object) -> NoReturn:
    """The hook of a tensor that `take_cut_off` returned."""
    raise RuntimeError(
        "backward() reached a tensor that was computed in another process. Its autograd graph "
        "stayed there, so the tensors that it came from would get no gradient: compute it here, "
        "as in a fixture with @pytest_distgpu.per_rank, or detach() it"
    )


vars(refuse_backward)["__torch_unserializable__"] = True  # see torch.utils.hooks


def _leaves_of(tensor: torch.Tensor) -> set[int]:
    nodes, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [before for before, _ in node.next_functions]
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def _on_device(storage: object, device: str) -> object:
    import torch

    moved = torch.serialization.default_restore_location(
        torch_private.untyped_storage(storage), device
    )
    return torch_private.typed_storage(moved, torch.uint8)


def memory_at(start: int, size: int) -> memoryview:
    """The bytes at an address, without a copy."""
    if not size:
        return memoryview(bytearray())
    return memoryview((ctypes.c_char * size).from_address(start)).cast("B")
