"""Finds the places in the user's own modules that a fixture changes.

Containers, and the user's classes, objects and functions, are compared entry by entry, so that a
rank can change just that entry. Any other object is *opaque*: only its library knows which of its
parts belong together. It is compared by its pickle, and a rank gets it whole.
"""

from __future__ import annotations

import contextlib
import pickle
import sys
import threading
import types
import warnings
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from .._core import torch_private
from .._core.tensor_pickling import memory_at
from .._item.fixture_rules import PROCESS_BOUND
from .._item.program_state import PLAIN_HOLDERS, Assignment, Place, StateCopy, is_large

# A place in one of the user's modules, whose root is the module's file.
Global = tuple[types.ModuleType, Place]
_ENTERED = (*PLAIN_HOLDERS, tuple, types.CellType, threading.local, ContextVar)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_CONSTANT = {int, float, bool, str, bytes, type(None), property, classmethod, staticmethod}
_CONSTANT |= {types.GetSetDescriptorType, types.MemberDescriptorType}
_NO_DATA = {*PROCESS_BOUND, "typing", "__future__"}  # packages whose objects no fixture changes
_WEAK = (weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_MOST_BYTES = 256 << 20  # of a tensor or an array that is read. A larger one may map a file.


@dataclass
class Changes:
    """What a fixture did to the user's modules, and where those hold what it may have given."""

    changed: list[Global] = field(default_factory=list)
    holders: list[Global] = field(default_factory=list)  # those that are its value
    # For each object that has tensors: their ids, and its places.
    with_tensors: list[tuple[set[int], list[Global]]] = field(default_factory=list)


class OwnState:
    """The state of the user's modules, each as it was when it was added.

    `of_libraries` has the ids of the objects that libraries hold, such as `os.environ`, of which a
    copy would be of no use. Without it, opaque objects are not looked at.
    """

    def __init__(
        self, modules: Mapping[Any, types.ModuleType], of_libraries: Container[int] | None = None
    ) -> None:
        self.names: set[str] = set()
        self._modules: dict[Any, types.ModuleType] = {}
        self._of_libraries = of_libraries
        self._opaque: dict[int, object] = {}  # by their ids, as are the next two
        self._checksums: dict[int, int | None] = {}
        self._tensors: dict[int, set[int]] = {}
        self._copy = StateCopy({}, self._visit)
        self.add(modules)

    def add(self, modules: Mapping[Any, types.ModuleType]) -> None:
        self.names.update(module.__name__ for module in modules.values())
        self._modules |= modules
        self._copy.add(modules)
        if (of_libraries := self._of_libraries) is None:
            return

        def is_apart(part: object) -> bool:
            return part in self or id(part) in of_libraries

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for key, value in self._opaque.items():
                if key not in self._checksums and key not in of_libraries:
                    fingerprint = _Fingerprint(value, is_apart)
                    self._checksums[key] = fingerprint.checksum
                    if fingerprint.tensors:
                        self._tensors[key] = fingerprint.tensors

    def __contains__(self, holder: object) -> bool:
        """Whether it is compared entry by entry."""
        return holder in self._copy

    def changes(self, value: object, in_ranks: OwnState) -> Changes:
        """What has changed since, by a fixture that gave `value`. Ranks start with `in_ranks`."""
        now = OwnState(self._modules, self._of_libraries)
        assigned = [
            change._replace(place=(*now._copy.place_of(change.holder), change.place[-1]))
            for change in self._copy.changes()
            if change.holder in now
        ]
        rewritten = {
            key
            for key, checksum in now._checksums.items()
            if checksum is not None and self._checksums.get(key, checksum) != checksum
        }
        is_data = value in now or now._checksums.get(id(value)) is not None
        given = {id(value)} if is_data and not issubclass(type(value), (tuple, *_CODE)) else set()
        holders: dict[int, list[Assignment]] = {key: [] for key in (*given, *now._tensors)}
        for held in now._copy.holding(holders):
            if held.holder in in_ranks:
                holders[id(held.after)].append(held)
        places = {key: now._writable(held, in_ranks) for key, held in holders.items()}
        return Changes(
            changed=now._writable([*assigned, *now._copy.holding(rewritten)], in_ranks),
            holders=places.get(id(value), []),
            with_tensors=[(tensors, places[key]) for key, tensors in now._tensors.items()],
        )

    def _writable(self, assignments: Iterable[Assignment], in_ranks: OwnState) -> list[Global]:
        """The places to which a rank must write.

        It cannot write into a tuple, or into an object that an earlier test made here. Such a
        holder is sent whole, to each place that has it.
        """
        places, whole, pending = [], set(), list(assignments)
        while pending:
            more = set()
            for place, holder, _, _ in pending:
                if holder in in_ranks and not issubclass(type(holder), tuple):
                    places.append((self._modules[place[0]], place))
                elif id(holder) not in whole:
                    more.add(id(holder))
            whole |= more
            pending = list(self._copy.holding(more))
        return places

    def _visit(self, value: Any) -> bool:
        """Says whether to compare `value` entry by entry, and takes note of it if it is opaque."""
        kind = type(value)
        if kind in _CONSTANT:
            return False
        if kind is types.FunctionType:
            return value.__globals__.get("__name__") in self.names
        if issubclass(kind, type):
            return value.__module__ in self.names
        if issubclass(kind, _CODE) or str(kind.__module__).partition(".")[0] in _NO_DATA:
            return False
        entered = issubclass(kind, _ENTERED) or kind.__module__ in self.names
        if not entered or is_large(value) or _is_a(value, "torch", "Tensor"):
            self._opaque[id(value)] = value
        return entered


class _Fingerprint:
    """A checksum of an object's pickle, or None if it has none. That pickle is never loaded.

    Code stands in it by its identity, as do the parts for which `is_apart` holds: those that
    are compared by themselves, or belong to a library.
    """

    def __init__(self, value: object, is_apart: Callable[[object], bool]) -> None:
        self._value, self._is_apart = value, is_apart
        self.checksum: int | None = 0
        self.tensors: set[int] = set()  # the ids of those that it holds
        try:
            _Pickler(self).dump(value)
        except Exception:  # a connection, a lock or the like, which no rank could be given
            self.checksum, self.tensors = None, set()

    def write(self, data: Any) -> None:
        raw = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.checksum = zlib.crc32(raw, self.checksum or 0)

    def stand_in(self, obj: Any) -> object:
        """What to pickle in place of `obj`, or None for `obj` itself."""
        kind = type(obj)
        if kind in _CONSTANT:
            return None
        if issubclass(kind, _WEAK):
            raise pickle.PicklingError("its items come and go")
        if _is_a(obj, "torch", "Tensor") and id(obj) not in self.tensors:
            self.tensors.add(id(obj))
            return _state_of(obj)
        is_huge = _is_a(obj, "numpy", "ndarray") and obj.nbytes > _MOST_BYTES
        if is_huge or issubclass(kind, _CODE) or id(obj) in self.tensors:
            return id(obj)
        return id(obj) if obj is not self._value and self._is_apart(obj) else None


class _BulkPickler(pickle.Pickler):
    """For a large container. It runs no Python code for numbers, strings and plain containers."""

    def __init__(self, into: _Fingerprint) -> None:
        super().__init__(into, protocol=5)
        self._into = into

    def reducer_override(self, obj: Any) -> Any:
        stand_in = None if obj is repr else self._into.stand_in(obj)
        return NotImplemented if stand_in is None else (repr, (stand_in,))


class _Pickler(pickle.Pickler):
    def __init__(self, into: _Fingerprint) -> None:
        super().__init__(into, protocol=5)
        self._into = into

    def persistent_id(self, obj: Any) -> object:
        stand_in = self._into.stand_in(obj)
        if stand_in is None and is_large(obj):
            _BulkPickler(self._into).dump(obj)
            return "large"
        return stand_in


def _state_of(tensor: Any) -> list[object]:
    state = [id(tensor), tensor.requires_grad, tensor.grad if tensor.is_leaf else None]
    state += [vars(tensor), torch_private.tensor_hooks(tensor)]
    with contextlib.suppress(RuntimeError):  # an inference tensor does not count its writes
        state.append(tensor._version)
    with contextlib.suppress(RuntimeError):  # a sparse or a meta one has no bytes to read
        storage = tensor.untyped_storage()
        state += [storage.data_ptr(), tensor.storage_offset(), tuple(tensor.shape)]
        if storage.data_ptr() and storage.nbytes() <= _MOST_BYTES:
            on_cpu = storage.cpu()
            state.append(zlib.crc32(memory_at(on_cpu.data_ptr(), on_cpu.nbytes())))
    return state


def _is_a(value: object, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))
