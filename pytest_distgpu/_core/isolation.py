"""Keeps the harness out of the reach of what tests patch.

The harness runs in the same processes as tests, which replace clocks, `open`, `os.getpid` or all
of `os` (freezegun, pyfakefs, pytest-socket, mocks). So every module of this package is loaded
with its own builtins, whose `import` gives *private copies* of the modules that are listed below.
Harness code needs no care: it says `import os`, and calls what no test has touched.

Undoing a test's patches around our calls would not do, since the test's threads run meanwhile.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import os
import sys
import types
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from typing import Any

# Copied now, before any test runs. Their classes and data, such as `os.environ`, stay shared.
COPIED = ("os", "posixpath", "genericpath", "io", "time", "json", "select", "signal", "fcntl")
# Run again from source on first use, since the methods of their classes call the above.
RELOADED = ("pickle", "shutil", "socket", "subprocess", "tempfile", "filelock")

_PRIVATE = "_distgpu_private"  # the package that holds the copies
_HARNESS = os.path.dirname(os.path.dirname(__file__))
# Python keeps one finder for each spelling of a directory. Nobody else spells them so: /a/././.
_SOURCES = [os.path.join(os.path.abspath(str(entry)), *[os.curdir] * 3) for entry in sys.path]
_OURS = tuple(directory + os.sep for directory in (_HARNESS, *_SOURCES))
_plain_import = builtins.__import__
_copies: dict[str, types.ModuleType] = {}
_loaded: dict[str, types.ModuleType] = {}


class _Copy(types.ModuleType):
    """A private copy of a module. What the harness sets on it is set on the original too."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        # The import system sets dunders and submodules, which are the copy's own.
        if not name.startswith("__") and not isinstance(value, types.ModuleType):
            setattr(importlib.import_module(self.__name__.partition(".")[2]), name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _import, (self.__name__.partition(".")[2],)


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = None, level: int = 0
) -> Any:
    __tracebackhide__ = True
    top = name.partition(".")[0]
    # C code, such as pickle's, passes an empty `fromlist` and then looks in sys.modules.
    if not level and (fromlist or fromlist is None):
        if top in _copies:
            return functools.reduce(getattr, name.split(".")[1:] if fromlist else (), _copies[top])
        if top in RELOADED:
            module = _plain_import(f"{_PRIVATE}.{name}", None, None, fromlist or ("__name__",))
            return module if fromlist else importlib.import_module(f"{_PRIVATE}.{top}")
    return _plain_import(name, globals, locals, fromlist, level)


_builtins = {**vars(builtins), "__import__": _import}


class _PrivateLoader:
    """Loads a source file with the private builtins, and only once.

    It is no subclass of SourceFileLoader, whose files pytest would load itself to rewrite them.
    """

    def __init__(self, name: str, path: str) -> None:
        self._source = SourceFileLoader(name, path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def create_module(self, spec: ModuleSpec) -> types.ModuleType | None:
        # pyfakefs and patch.dict(sys.modules) forget the modules that a test imported.
        return _loaded.get(spec.name) or (_Copy(spec.name) if spec.parent == _PRIVATE else None)

    def exec_module(self, module: types.ModuleType) -> None:
        if module.__name__ not in _loaded:
            vars(module)["__builtins__"] = _builtins
            self._source.exec_module(module)
            _loaded[module.__name__] = module


def _finder(path: str) -> FileFinder:
    if not (path + os.sep).startswith(_OURS):
        raise ImportError("not a directory of the harness")
    loader: Any = _PrivateLoader
    return FileFinder(path, (loader, [".py"]))


def _copy_modules() -> None:
    originals = {}
    for name in COPIED:
        with contextlib.suppress(ImportError):  # Windows has no fcntl
            originals[name] = importlib.import_module(name)
            _copies[name] = _Copy(f"{_PRIVATE}.{name}")
    copy_of = {id(vars(module)): _copies[name] for name, module in originals.items()}

    def private(value: Any) -> Any:
        if isinstance(value, types.BuiltinFunctionType):
            # freezegun and pyfakefs search all modules for the functions that they know.
            return functools.partial(value)
        if isinstance(value, types.ModuleType):
            return copy_of.get(id(vars(value)), value)
        if isinstance(value, types.FunctionType) and (home := copy_of.get(id(value.__globals__))):
            code, defaults, closure = value.__code__, value.__defaults__, value.__closure__
            function = types.FunctionType(code, vars(home), None, defaults, closure)
            function.__kwdefaults__ = value.__kwdefaults__
            return function
        return value

    for copy in _copies.values():
        vars(copy)["__builtins__"] = _builtins
    for name, module in originals.items():
        values = {key: value for key, value in vars(module).items() if not key.startswith("__")}
        vars(_copies[name]).update({key: private(value) for key, value in values.items()})


def _install() -> None:
    _copy_modules()
    package = sys.modules[_PRIVATE] = types.ModuleType(_PRIVATE)
    package.__path__ = _SOURCES
    sys.path_hooks.insert(0, _finder)
    for directory in (_HARNESS, os.path.dirname(__file__)):  # searched to find this file
        sys.path_importer_cache.pop(directory, None)


_install()
