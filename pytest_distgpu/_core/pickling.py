"""cloudpickle, with rules for test files and tensors, and errors that name the object at fault.

A `Sender` packs values into parcels, and a `Receiver` unpacks those in the same order. What the
values share, in one parcel or across several, they share on arrival too.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import io
import pickle
import pkgutil
import reprlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle

from . import large_values, tensor_pickling, torch_private
from .environment import is_installed, is_library
from .errors import BadInput
from .large_values import Stored, ValueFile

Check = Callable[[object], None]
# Filled in a rank. Several conftest.py files can share a module name, so they go by path.
modules_by_path: dict[str, types.ModuleType] = {}


def dumps(
    value: object,
    what: str,
    way_out: str,
    *,
    with_source: bool = False,
    by_path: Iterable[types.ModuleType] = (),
    large: str | None = None,
    imports: list[str] | None = None,
) -> bytes:
    """Pickles `value` for `pickle.loads`, or raises BadInput with `what` it is and the `way_out`.

    `with_source` sends along the code of modules that a rank cannot or must not import, and
    `imports` is then given the names of the others. Large parts go to the value file `large`.
    """
    sender = Sender(with_source, by_path)
    sender.add(value, what, way_out)
    if imports is not None:
        imports[:] = sender.imports
    return pickle.dumps(_Alone(sender.pack(large)))


@dataclass(frozen=True)
class Parcel:
    """Some pickled values, and the memory of their tensors and arrays."""

    count: int
    stream: bytes | Stored
    blocks: list[bytes | Stored]
    positions: list[tensor_pickling.Position]


@dataclass(frozen=True)
class _Alone:
    """A parcel of one value, which unpickles as that value."""

    parcel: Parcel

    def __reduce__(self) -> tensor_pickling.Reduced:
        return _unpack_alone, (self.parcel,)


def _unpack_alone(parcel: Parcel) -> object:
    return Receiver().unpack(parcel)[0]


def _accept(value: object) -> None:
    pass


class Sender(cloudpickle.Pickler):  # type: ignore[misc]
    """Packs parcels. It cannot be used again once it has raised."""

    def __init__(self, with_source: bool = False, by_path: Iterable[types.ModuleType] = ()) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self.imports: list[str] = []
        self._with_source = with_source
        self._by_path = by_path
        self._seen = set(cloudpickle.list_registry_pickle_by_value())
        self._registered: list[types.ModuleType] = []
        self._tensors = tensor_pickling.TensorReducer()
        self._count = 0
        self._check: Check = _accept

    def add(self, value: object, what: str, way_out: str, check: Check = _accept) -> None:
        """Adds a value to the next parcel, or raises BadInput with `what` it is and the `way_out`.

        `check` sees each object that is not of a builtin type, and may raise to refuse it.
        """

        def attempt(part: object) -> None:
            Sender(self._with_source, self._by_path)._add(part, check)

        try:
            self._add(value, check)
        except Exception as error:
            path, culprit = _culprit(value, attempt, check)
            inside = f" (at {' -> '.join(path)})" if path else ""
            raise BadInput(
                f"{what} cannot be pickled, because of the {type(culprit).__name__} "
                f"{reprlib.repr(culprit)}{inside}: {error}. {way_out}"
            ) from None

    def has_sent_any(self, tensors: set[int]) -> bool:
        """Whether any of the leaf tensors with these ids is a part of a value that was added."""
        return not tensors.isdisjoint(self._tensors.leaves)

    def pack(self, large: ValueFile | str | None) -> Parcel:
        """Ends a parcel. Its large parts go to the value file `large`."""
        self.dump(self._tensors.take_cut_off())
        blocks, positions = self._tensors.take_memory()
        with self._stream.getbuffer() as written:
            *stored, stream = large_values.store([*blocks, written], large)
        self._stream.seek(0)
        self._stream.truncate()
        count, self._count = self._count, 0
        return Parcel(count, stream, stored, positions)

    def _add(self, value: object, check: Check) -> None:
        self._check = check
        self._count += 1
        try:
            self.dump(value)
            while dropped := self._tensors.dropped:
                self._tensors.dropped = []
                self.dump(dropped)
            self.dump(None)
        finally:
            while self._registered:
                cloudpickle.unregister_pickle_by_value(self._registered.pop())

    def reducer_override(self, obj: Any) -> Any:
        self._check(obj)
        if isinstance(obj, types.CodeType):
            # cloudpickle 3.1.3 blanks the file's name, which tracebacks and coverage need.
            build, parts = self.dispatch_table[types.CodeType](obj)
            return build, tuple(obj.co_filename if p == "<dynamic-code>" else p for p in parts)
        if isinstance(obj, type | types.FunctionType):
            for module in self._by_path:
                name = obj.__name__
                if obj.__module__ == module.__name__ and vars(module).get(name) is obj:
                    return _look_up, (module.__file__, module.__name__, name)
            self._consider(obj.__module__)
        elif operator := torch_private.operator_name(obj):
            return pkgutil.resolve_name, (operator,)
        elif isinstance(obj, types.ModuleType):
            self._consider(name := obj.__name__)
            # cloudpickle would copy a module of a subclass, such as transformers' lazy one.
            special = type(obj) is not types.ModuleType and sys.modules.get(name) is obj
            if special and (is_installed(name) or name.startswith("torch.")):
                return importlib.import_module, (name,)
        elif reduced := self._tensors.reduce(obj):
            return reduced
        return super().reducer_override(obj)

    def _consider(self, name: str) -> None:
        if self._with_source and name not in self._seen and name in sys.modules:
            self._seen.add(name)
            if _needs_source(sys.modules[name]):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self._registered.append(sys.modules[name])
            else:
                self.imports.append(name)


class Receiver(pickle.Unpickler):
    """Unpacks the parcels of one `Sender`."""

    def __init__(self) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self._blocks = tensor_pickling.Blocks()

    def unpack(self, parcel: Parcel) -> list[Any]:
        self._blocks.add(parcel.blocks, parcel.positions)
        stream = bytearray(len(parcel.stream))
        large_values.read(parcel.stream, memoryview(stream))
        self._stream.write(stream)
        del stream
        self._stream.seek(0)
        values = []
        for _ in range(parcel.count):
            values.append(self.load())
            while dropped := self.load():
                for owner, name, value in dropped:
                    setattr(owner, name, value)
        for tensor in self.load():
            tensor.register_hook(tensor_pickling.refuse_backward)
        self._stream.seek(0)
        self._stream.truncate()
        return values

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._blocks if found is tensor_pickling.Blocks else found


def module_at(path: str, name: str) -> types.ModuleType:
    """A module of the user's, in a rank."""
    return modules_by_path.get(path) or importlib.import_module(name)


def _look_up(path: str, module: str, name: str) -> object:
    return getattr(module_at(path, module), name)


def _needs_source(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__") or ""
    name = module.__name__
    if not file.endswith(".py") or is_library(file):
        return False
    # By value, a test file keeps its rewritten asserts.
    if "@pytest_ar" in vars(module) and name not in _shipped_with_plugins():
        return True
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names:
        return False
    finders: list[Any] = [importlib.machinery.PathFinder, *sys.meta_path]
    for finder in finders:
        with contextlib.suppress(Exception):
            if spec := finder.find_spec(top, None):
                return bool(spec.origin != getattr(sys.modules.get(top), "__file__", None))
    return True


@functools.cache
def _shipped_with_plugins() -> set[str]:
    """pytest rewrites every module of a distribution that has a plugin, as ours has `fsdp_lite`."""
    import importlib.metadata

    plugins = importlib.metadata.entry_points(group="pytest11")
    records = (plugin.dist.read_text("RECORD") or "" for plugin in plugins if plugin.dist)
    files = (line.partition(",")[0] for record in records for line in record.splitlines())
    names = (file.removesuffix(".py") for file in files if file.endswith(".py"))
    return {name.removesuffix("/__init__").replace("/", ".") for name in names}


def _culprit(value: object, attempt: Check, check: Check) -> tuple[list[str], object]:
    """Follows the parts of `value` that fail, down to the innermost one."""
    path: list[str] = []
    seen = {id(value)}
    while len(path) < 20 and not _raises(check, value):
        for label, part in _parts(value):
            if id(part) not in seen:
                seen.add(id(part))
                if _raises(attempt, part):
                    path.append(label)
                    value = part
                    break
        else:
            break
    return path, value


def _raises(check: Check, value: object) -> bool:
    try:
        check(value)
    except Exception:
        return True
    return False


def _parts(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                yield f"variable {name!r}", cell.cell_contents
        for name in value.__code__.co_names:
            if name in value.__globals__:
                yield f"global {name!r}", value.__globals__[name]
        yield from (("a default argument", default) for default in value.__defaults__ or ())
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    else:
        yield from ((f".{name}", part) for name, part in getattr(value, "__dict__", {}).items())
