"""Finds the places in the user's own modules that a fixture changes.

Containers, and the user's classes, objects and functions, are compared entry by entry, so that a
rank can change just that entry. Any other object is *opaque*: only its library knows which of its
parts belong together. It is compared by its pickle, and a rank gets it whole.
"""

from __future__ import annotations

import contextlib
import gc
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
from .._item import program_state
from .._item.fixture_rules import PROCESS_BOUND
from .._item.program_state import PLAIN_HOLDERS, Assignment, Place, StateCopy, is_large
from .leftovers import Variable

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
    left: list[Global] = field(default_factory=list)  # the leftovers that it may have assigned
    holders: list[Global] = field(default_factory=list)  # those that are its value
    # For each object that has tensors: their ids, and its places.
    with_tensors: list[tuple[set[int], list[Global]]] = field(default_factory=list)


class OwnState:
    """The state of the user's modules, each as it was when it was added.

    `of_libraries` has the ids of the objects that libraries hold, such as `os.environ`, of which a
    copy would be of no use.
    """

    def __init__(
        self, modules: Mapping[Any, types.ModuleType], of_libraries: Container[int]
    ) -> None:
        self.names: set[str] = set()
        self.modules: dict[Any, types.ModuleType] = {}
        self._of_libraries = of_libraries
        self._opaque: dict[int, object] = {}  # by their ids, as are the next two
        self._checksums: dict[int, int | None] = {}
        self._tensors: dict[int, set[int]] = {}
        self._copy = StateCopy({}, self._visit)
        self.add(modules)

    def add(self, modules: Mapping[Any, types.ModuleType]) -> None:
        self.names.update(module.__name__ for module in modules.values())
        self.modules |= modules
        self._copy.add(modules)

        def is_apart(part: object) -> bool:
            return part in self or id(part) in self._of_libraries

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for key, value in self._opaque.items():
                if key not in self._checksums and key not in self._of_libraries:
                    fingerprint = _Fingerprint(value, is_apart)
                    self._checksums[key] = fingerprint.checksum
                    if fingerprint.tensors:
                        self._tensors[key] = fingerprint.tensors

    def __contains__(self, holder: object) -> bool:
        """Whether it is compared entry by entry."""
        return holder in self._copy

    def changes(
        self, value: object, in_ranks: OwnState, repeated: list[Assignment], left: list[Assignment]
    ) -> Changes:
        """What has changed since, by a fixture that gave `value`. Ranks start with `in_ranks`.

        Of the leftovers, it has assigned `repeated` again, and could reach `left`.
        """
        now = OwnState(self.modules, self._of_libraries)
        is_data = value in now or now._checksums.get(id(value)) is not None
        given = {id(value)} if is_data and not issubclass(type(value), (tuple, *_CODE)) else set()
        holders: dict[int, list[Assignment]] = {key: [] for key in (*given, *now._tensors)}
        for held in now._copy.holding(holders):
            if held.holder in in_ranks:
                holders[id(held.after)].append(held)
        places = {key: now._writable(held, in_ranks) for key, held in holders.items()}
        return Changes(
            changed=now._writable([*now._since(self), *repeated], in_ranks),
            left=now._writable(left, in_ranks),
            holders=places.get(id(value), []),
            with_tensors=[(tensors, places[key]) for key, tensors in now._tensors.items()],
        )

    def _since(self, earlier: OwnState) -> list[Assignment]:
        """What differs from an earlier state. This one must be up to date."""
        assigned = [
            change._replace(place=(*self._copy.place_of(change.holder), change.place[-1]))
            for change in earlier._copy.changes()
            if change.holder in self
        ]
        rewritten = {
            key
            for key, checksum in self._checksums.items()
            if checksum is not None and earlier._checksums.get(key, checksum) != checksum
        }
        return [*assigned, *self._copy.holding(rewritten)]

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
                    places.append((self.modules[place[0]], place))
                elif id(holder) not in whole:
                    more.add(id(holder))
            whole |= more
            pending = list(self._copy.holding(more))
        return places

    def _referrers(self, roots: Iterable[object]) -> dict[int, list[int]]:
        """For each object that the roots lead to, other than through a module, those that hold it.

        All are given by their ids.
        """
        pending = list(roots)
        found: dict[int, list[int]] = {id(root): [] for root in pending}
        while pending:
            holder = pending.pop()
            for part in self._referents(holder):
                if type(part) not in _CONSTANT:
                    if id(part) not in found:
                        pending.append(part)
                    found.setdefault(id(part), []).append(id(holder))
        return found

    def _referents(self, value: Any) -> Iterable[object]:
        kind = type(value)
        if issubclass(kind, types.ModuleType) or is_large(value):
            return ()
        if value in self:
            bases = value.__bases__ if issubclass(kind, type) else ()
            return kind, *bases, *program_state.parts(value)
        is_code = issubclass(kind, (type, types.FunctionType, types.FrameType))
        if is_code or _has_no_data(kind) or id(value) in self._of_libraries:
            return ()
        return gc.get_referents(value)

    def _visit(self, value: Any) -> bool:
        """Says whether to compare `value` entry by entry, and takes note of it if it is opaque."""
        kind = type(value)
        if kind in _CONSTANT:
            return False
        if kind is types.FunctionType:
            return value.__globals__.get("__name__") in self.names
        if issubclass(kind, type):
            return value.__module__ in self.names
        if issubclass(kind, _CODE) or _has_no_data(kind):
            return False
        entered = issubclass(kind, _ENTERED) or kind.__module__ in self.names
        if not entered or is_large(value) or _is_a(value, "torch", "Tensor"):
            self._opaque[id(value)] = value
        return entered


class Leftovers:
    """The places in the user's modules that differ from what ranks start with.

    Code can reach one only through its inputs, or by looking up one of the globals in `variables`.
    """

    def __init__(self, now: OwnState, in_ranks: OwnState) -> None:
        self._state, self._changes = now, now._since(in_ranks)
        self._imported = in_ranks._opaque
        self._values: dict[Variable, object] = {
            (module, name): value
            for module in (now.modules.values() if self._changes else ())
            for name, value in program_state.table_of(module).items()
            if name != "__builtins__" and type(value) not in _CONSTANT
        }
        referrers = now._referrers(self._values.values())
        ways_in, pending = set(), list(map(_changed_object, self._changes))
        while pending:
            if (key := pending.pop()) not in ways_in:
                ways_in.add(key)
                pending += referrers.get(key, ())
        self._assigned: set[Variable] = {
            (holder, str(place[-1]))
            for place, holder, before, after in self._changes
            if isinstance(holder, types.ModuleType) and before is not after
        }
        ways_in -= set(map(id, now.modules.values()))  # their own globals are looked up next
        ways_in |= {id(change.after) for change in self._changes} & self._imported.keys()
        leading = {variable for variable, value in self._values.items() if id(value) in ways_in}
        self.variables = self._assigned | leading

    def repeated(self, used: set[Variable]) -> list[Assignment]:
        """Those that hold an object from an import, such as a mock, which was looked up elsewhere.

        That is no cache, so it is an error if it cannot be copied.
        """
        return [
            change
            for change in self._changes
            if change.after is not change.before and id(change.after) in self._imported
            if any(
                self._values.get(variable) is change.after
                for variable in used
                if variable[0] is not change.holder or variable[1] != change.place[-1]
            )
        ]

    def within_reach(self, used: set[Variable], inputs: list[object]) -> list[Assignment]:
        """Those that code may have assigned, given its inputs and the globals that it looked up.

        A global flag may say that its module has been set up, so the whole module goes with it.
        """
        if not self._changes:
            return []
        assigned = {(id(module), name) for module, name in used & self._assigned}
        whole = {m for m, name in used & self._assigned if type(vars(m).get(name)) is bool}
        values = [value for key, value in self._values.items() if key in used or key[0] in whole]
        roots = (root for root in (*inputs, *values) if type(root) not in _CONSTANT)
        reached = self._state._referrers(roots).keys() - map(id, self._state.modules.values())
        reached |= set(map(id, whole))
        return [
            change
            for change in self._changes
            if _changed_object(change) in reached
            or (id(change.holder), change.place[-1]) in assigned
        ]


def _changed_object(change: Assignment) -> int:
    """The id of the holder, or of the opaque object if that has changed within."""
    return id(change.after if change.after is change.before else change.holder)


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


def _has_no_data(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _NO_DATA


def _is_a(value: object, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))
