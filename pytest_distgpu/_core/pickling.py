"""cloudpickle, with rules for test files and errors that name the object at fault."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import io
import reprlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cloudpickle

from . import large_values
from .environment import is_installed, is_library
from .errors import BadInput

# Filled in a rank. Several conftest.py files can share a module name, so they go by path.
modules_by_path: dict[str, types.ModuleType] = {}


def dumps(
    value: object,
    what: str,
    way_out: str,
    *,
    with_source: bool = False,
    by_path: Iterable[types.ModuleType] = (),
    large: large_values.Destination | None = None,
    imports: list[str] | None = None,
) -> bytes:
    """Pickles `value`, or raises BadInput with `what` it is and the `way_out`.

    `with_source` sends along the code of modules that a rank cannot or must not import, and
    `imports` is then given the names of the others. Large parts go to the value file `large`.
    """

    def attempt(item: object, writer: large_values.Writer | None = None) -> bytes:
        file = io.BytesIO()
        pickler = _Pickler(file, with_source, by_path, writer)
        try:
            pickler.dump(item)
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
        if imports is not None:
            imports[:] = pickler.imports
        return writer.finish(file.getbuffer()) if writer else file.getvalue()

    try:
        return attempt(value, large_values.Writer(large) if large else None)
    except Exception as error:
        path, culprit = _culprit(value, attempt)
        inside = f" (at {' -> '.join(path)})" if path else ""
        raise BadInput(
            f"{what} cannot be pickled, because of the {type(culprit).__name__} "
            f"{reprlib.repr(culprit)}{inside}: {error}. {way_out}"
        ) from None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self,
        file: io.BytesIO,
        with_source: bool,
        by_path: Iterable[types.ModuleType],
        writer: large_values.Writer | None,
    ) -> None:
        super().__init__(file, buffer_callback=writer.in_band if writer else None)
        self._writer = writer
        self.imports: list[str] = []
        self._with_source = with_source
        self._by_path = by_path
        self._seen = set(cloudpickle.list_registry_pickle_by_value())
        self.registered: list[types.ModuleType] = []

    def reducer_override(self, obj: Any) -> Any:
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
        elif isinstance(obj, types.ModuleType):
            self._consider(name := obj.__name__)
            # cloudpickle would copy a module of a subclass, such as transformers' lazy one.
            special = type(obj) is not types.ModuleType and sys.modules.get(name) is obj
            if special and is_installed(name):
                return importlib.import_module, (name,)
        elif self._writer and (reduced := self._writer.reduce_storage(obj)):
            return reduced
        return super().reducer_override(obj)

    def _consider(self, name: str) -> None:
        if self._with_source and name not in self._seen and name in sys.modules:
            self._seen.add(name)
            if _needs_source(sys.modules[name]):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self.registered.append(sys.modules[name])
            else:
                self.imports.append(name)


def _look_up(path: str, module: str, name: str) -> object:
    # A pickle that is kept for later tests can outlast the file that it was made for.
    return getattr(modules_by_path.get(path) or importlib.import_module(module), name)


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


def _culprit(value: object, attempt: Callable[[object], bytes]) -> tuple[list[str], object]:
    """Follows the parts of `value` that fail, down to the innermost one."""
    path: list[str] = []
    seen = {id(value)}
    while len(path) < 20:
        for label, part in _parts(value):
            if id(part) not in seen:
                seen.add(id(part))
                try:
                    attempt(part)
                except Exception:
                    path.append(label)
                    value = part
                    break
        else:
            break
    return path, value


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
