"""What a job's code says about its imports, so that a template can make them ahead of it."""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.machinery
import linecache
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType

from ..._core import coverage, environment
from ..._rank.steps import ImportLibrary

_IMPORTING_CALLS = frozenset({"import_module", "importorskip", "__import__"})
# Instructions after which an import may depend on what the code has done.
_EFFECTS = ("CALL", "PRECALL", "STORE_ATTR", "STORE_SUBSCR", "DELETE_", "FOR_ITER")


@dataclass(frozen=True)
class Libraries:
    """The imports that a job is sure to begin with, and what may sway its later ones."""

    origin: str = ""  # the file of its code: jobs of one file are taken to import alike
    steps: tuple[ImportLibrary, ...] = ()
    own: frozenset[str] = frozenset()  # the user's modules and packages among them, as paths
    variables: frozenset[str] = frozenset()  # those that it may set before a later import
    complete: bool = True  # if not, no later import may be made ahead of the job


def of_function(function: object, pickled_modules: Iterable[str]) -> Libraries:
    """For `run()`: the modules that its pickle refers to, and those it starts by importing."""
    code = getattr(function, "__code__", None)
    leading = _leading_imports(code) if isinstance(code, CodeType) else ()
    codes = {code, *_own_code([function])} if isinstance(code, CodeType) else ()
    origin = getattr(code, "co_filename", "")
    variables = _variables(codes, leading, origin)
    referred = [ImportLibrary(name) for name in pickled_modules]
    return _libraries(origin, [*referred, *leading], variables, "")


def of_script(path: str) -> Libraries:
    """For `run_script()`: the imports at the top of the file."""
    try:
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return Libraries()  # the ranks will report it
    leading, directory = _leading_imports(code), os.path.dirname(os.path.realpath(path))
    return _libraries(path, leading, _variables([code], leading), directory)


def of_test(path: str, functions: Iterable[object]) -> Libraries:
    """For a test and its fixtures, whose files the template has imported."""
    return Libraries(path, variables=_variables(_own_code(functions), (), path))


def is_shareable(module: str) -> bool:
    """Whether a template may import it for ranks, as far as its name tells."""
    top = module.partition(".")[0]
    # torch's test helpers change global flags when imported.
    barred = module.startswith("torch.testing._internal") or module.endswith("__main__")
    return not (barred or top in sys.stdlib_module_names or "distgpu" in top)


def _libraries(
    origin: str, imports: Iterable[ImportLibrary], variables: frozenset[str], directory: str
) -> Libraries:
    steps, own = [], set()
    for step in dict.fromkeys(imports):
        path = _find(step.module.partition(".")[0], directory) if is_shareable(step.module) else ""
        if path and environment.is_library(path):
            steps.append(step)
        # Coverage sees no import that a template makes.
        elif path and (step.module in sys.modules or not coverage.options()):
            steps.append(ImportLibrary(step.module, step.names, directory))
            own.add(path)
        elif path:
            return Libraries(origin, tuple(steps), frozenset(own), variables, complete=False)
    return Libraries(origin, tuple(steps), frozenset(own), variables)


def _find(top: str, directory: str) -> str:
    """The file, or the folder of a namespace package, that importing `top` would find."""
    spec = importlib.machinery.PathFinder.find_spec(top, [directory]) if directory else None
    if spec is None and (file := environment.file_of(top)):
        return file
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):
            spec = spec or finder.find_spec(top, None)
    return (spec.origin or next(iter(spec.submodule_search_locations or ()), "")) if spec else ""


def _own_code(functions: Iterable[object]) -> Collection[CodeType]:
    """The code of those that are the user's, and of the user's functions that they name."""
    found: set[CodeType] = set()
    todo = list(functions)
    while todo:
        function = todo.pop()
        if type(function) is MethodType:
            function = function.__func__
        if type(function) is not FunctionType or function.__code__ in found:
            continue
        todo.append(vars(function).get("__wrapped__"))
        if environment.is_library(function.__code__.co_filename):
            continue
        found.add(function.__code__)
        names = _names(function.__code__)
        named = [function.__globals__.get(name) for name in names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                named.append(cell.cell_contents)
        modules = [vars(value) for value in named if type(value) is ModuleType]
        todo += [*named, *(module.get(name) for module in modules for name in names)]
    return found


def _variables(
    codes: Collection[CodeType], leading: Collection[ImportLibrary], file: str = ""
) -> frozenset[str]:
    """The names that the code may set, if it has more imports than the `leading` ones.

    Those in decorators, constants and parameters are found in the rest of its `file`.
    """
    if sum(map(_import_count, codes)) <= len(leading):
        return frozenset()
    return _words(file).union(*map(_strings, codes))


@functools.lru_cache(16)
def _words(file: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", "".join(linecache.getlines(file))))


@functools.lru_cache(256)
def _names(code: CodeType) -> frozenset[str]:
    inner = (_names(c) for c in code.co_consts if isinstance(c, CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(256)
def _leading_imports(code: CodeType) -> tuple[ImportLibrary, ...]:
    """The imports that come before all else."""
    leading: list[ImportLibrary] = []
    operands: list[object] = [0, None]
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if (name.startswith(_EFFECTS) and "INTRINSIC" not in name) or "JUMP_" in name:
            break
        if name == "IMPORT_NAME" and operands[-2] == 0:  # the level, then the names after `from`
            names = operands[-1] if isinstance(operands[-1], tuple) else ()
            leading.append(ImportLibrary(instruction.argval, names))
        if name != "EXTENDED_ARG":
            operands.append(instruction.argval)
    return tuple(leading)


@functools.lru_cache(256)
def _import_count(code: CodeType) -> int:
    own = code.co_code[::2].count(dis.opmap["IMPORT_NAME"])
    inner = sum(_import_count(c) for c in code.co_consts if isinstance(c, CodeType))
    return own + inner + len(_IMPORTING_CALLS.intersection(code.co_names))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType | tuple):
        for part in value.co_consts if isinstance(value, CodeType) else value:
            yield from _strings(part)
