"""The installed packages that a job imports before any code of the user's runs.

A template may import these ahead of the job. It imports no module of the user's: no inspection
could tell whether such an import gives the same result twice.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.machinery
import os
import sys
from collections.abc import Iterable, Iterator

from ..._core import environment
from ..._rank.steps import ImportLibrary


def of_pickle(modules: Iterable[str]) -> tuple[ImportLibrary, ...]:
    """For `run()`: the installed ones among the modules that its pickle refers to."""
    files = {name: environment.file_of(name.partition(".")[0]) for name in modules}
    return tuple(
        ImportLibrary(name, file)
        for name, file in files.items()
        if environment.is_library(file) and is_shareable(name)
    )


def of_script(path: str) -> tuple[ImportLibrary, ...]:
    """For `run_script()`: its leading imports, up to the first of the user's own modules."""
    directory = os.path.dirname(os.path.realpath(path))
    steps = []
    for module, names in _leading_imports(path):
        package = module.partition(".")[0]
        file = _find(package, directory)
        if file not in ("built-in", "frozen") and not environment.is_library(file):
            break
        if is_shareable(module):
            steps.append(ImportLibrary(module, file, names))
        elif package not in sys.stdlib_module_names:
            break
    return tuple(steps)


def is_shareable(module: str) -> bool:
    """Whether it is worth importing in a template, and may be, as far as its name tells."""
    # torch's test helpers change global flags when imported.
    if module.startswith("torch.testing._internal") or module.endswith("__main__"):
        return False
    package = module.partition(".")[0]
    return package not in sys.stdlib_module_names and package != "_distgpu_private"


def _leading_imports(path: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each module that a file imports before all else, with the names after its `import`."""
    try:
        with open(path, "rb") as file:
            tree = ast.parse(file.read(), path)
    except (OSError, SyntaxError, ValueError):
        return  # the ranks will report it
    first = 0 if ast.get_docstring(tree) is None else 1
    for statement in tree.body[first:]:
        if isinstance(statement, ast.Import):
            yield from ((alias.name, ()) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            yield statement.module, tuple(alias.name for alias in statement.names)
        else:
            return


def _find(package: str, directory: str) -> str:
    """The origin of a top-level package, as a script in `directory` would find it, or ""."""
    spec = importlib.machinery.PathFinder.find_spec(package, [directory])
    if spec and not spec.origin:
        spec = None  # a plain folder of that name loses to any real package
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):
            spec = spec or finder.find_spec(package, None)
    if spec is None:
        return ""
    return spec.origin or next(iter(spec.submodule_search_locations or ()), "")
