"""Loading that needs no pytest. A template runs a step if it safely can; else each rank does."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from .._check import kernels
from .._core import environment
from .._core.environment import ProcessEnv
from .._core.errors import BadInput
from .._core.messages import Step
from . import exits, loading
from .seeds import seed

_done: set[str] = set()
# Each with its new value, and the values that it may replace, if not all.
_variables: dict[str, tuple[str | None, list[str | None] | None]] = {}


def run_once(step: Step, seeded: bool = False) -> None:
    """With `seeded`, every process that runs the step draws the same numbers in it."""
    if step.key not in _done:
        if seeded and "torch" in sys.modules:
            seed(f"{os.path.basename(step.key)}:{os.environ.get('PYTEST_XDIST_WORKER')}")
        try:
            with loading.contained():
                step.run()
        finally:
            exits.forget_inherited_handlers()
        _done.add(step.key)


def keep_variables(names: Iterable[str], before: Mapping[str, str] | None) -> None:
    """Has ranks keep the values that loading gave these environment variables.

    With `before`, a job that has changed one since then keeps its own value.
    """
    for name in names:
        always = before is None or name in environment.RANK_VARIABLES
        _variables[name] = os.environ.get(name), None if always else [(before or {}).get(name)]


def apply_environment(process_env: ProcessEnv) -> None:
    """Gives this process that environment, with what its steps would have set there."""
    env = dict(process_env.env)
    for name, (value, only_over) in _variables.items():
        if only_over is None or env.get(name) in only_over:
            env.pop(name, None)
            env.update({} if value is None else {name: value})
    environment.apply(dataclasses.replace(process_env, env=env))


def is_done(step: Step) -> bool:
    return step.key in _done


@dataclass(frozen=True)
class ImportTorch:
    """Imports torch and attaches the collective check."""

    add_devices: Callable[[], None] | None = None  # called between the two
    key = "torch"

    def run(self) -> None:
        import torch.distributed

        if not torch.distributed.is_available():
            raise BadInput("this torch was built without torch.distributed: install another")
        with contextlib.suppress(ImportError):
            import numpy.random  # noqa: F401  (we seed it)
        if self.add_devices:
            self.add_devices()
        kernels.attach()


@dataclass(frozen=True)
class Preload:
    """Imports a module that `distgpu_preload` names."""

    key: str

    def run(self) -> None:
        try:
            importlib.import_module(self.key)
        except ImportError as error:
            raise BadInput(
                f"distgpu_preload names {self.key!r}, which cannot be imported ({error}): "
                "correct or remove the name"
            ) from None


@dataclass(frozen=True)
class PreloadModules:
    """Imports what earlier ranks imported, such as `torch._dynamo` for an optimizer."""

    modules: tuple[str, ...]

    @property
    def key(self) -> str:
        return f"{self.modules[0]} and {len(self.modules) - 1} more"

    def run(self) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in self.modules:
                with contextlib.suppress(Exception):  # some exist only in sys.modules
                    importlib.import_module(name)


@dataclass(frozen=True)
class ImportLibrary:
    """Runs an import statement that a job is about to."""

    module: str
    names: tuple[str, ...] = ()  # those after `from module import`
    directory: str = ""  # a script's, which comes first on its path

    @property
    def key(self) -> str:
        return " ".join(("import", self.module, *self.names, self.directory)).rstrip()

    def run(self) -> None:
        sys.path[:0] = filter(None, [self.directory])
        importlib.invalidate_caches()
        __import__(self.module, fromlist=self.names or ("__name__",))


@dataclass(frozen=True)
class ImportFile:
    """Imports a test file by its path, whatever `sys.path` makes of its name."""

    key: str
    name: str
    package: str

    def run(self) -> None:
        known = sys.modules.get(self.name)
        if getattr(known, "__file__", None) == self.key:
            return
        spec = importlib.util.spec_from_file_location(self.name, self.key)
        assert spec and spec.loader
        module = sys.modules[self.name] = importlib.util.module_from_spec(spec)
        module.__package__ = self.package
        spec.loader.exec_module(module)
