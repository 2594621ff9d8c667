"""Loading that needs no pytest. A template runs a step if it safely can; else each rank does."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .._check import kernels
from .._core import environment, simulation
from .._core.environment import ProcessEnv
from .._core.errors import BadInput
from .._core.messages import LoadStep
from . import exits, loading
from .seeds import seed

_done: set[str] = set()
_variables: dict[str, str | None] = {}  # as loading left them; None for one that it removed


def run_once(step: LoadStep, seeded: bool = False) -> None:
    """Runs a step, unless this process or its template has.

    With `seeded`, every process that runs the step draws the same random numbers in it.
    """
    if step.key not in _done:
        if seeded and "torch" in sys.modules:
            seed(f"{os.path.basename(step.key)}:{os.environ.get('PYTEST_XDIST_WORKER')}")
        try:
            with loading.contained():
                step.run()
        finally:
            exits.forget_inherited_handlers()
        _done.add(step.key)


def keep_variables(names: Iterable[str]) -> None:
    """Has ranks keep the values that loading gave these environment variables."""
    _variables.update({name: os.environ.get(name) for name in names})


def apply_environment(process_env: ProcessEnv) -> None:
    """Gives this process that environment, with what its steps would have set there."""
    if _variables:
        merged = {**process_env.env, **_variables}
        env = {name: value for name, value in merged.items() if value is not None}
        process_env = dataclasses.replace(process_env, env=env)
    environment.apply(process_env)


def is_done(step: LoadStep) -> bool:
    return step.key in _done


@dataclass(frozen=True)
class ImportTorch:
    """Imports torch and attaches the collective check."""

    add_devices: Callable[[], None] | None = None  # called between the two
    key = "torch"

    def run(self) -> None:
        simulation.is_launched = True
        import torch.distributed

        if not torch.distributed.is_available():
            raise BadInput("this torch was built without torch.distributed: install another")
        with contextlib.suppress(ImportError):
            import numpy.random  # noqa: F401  (we seed it)
        environment.is_library("")  # it looks for torch's folder once, and so no rank has to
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
    """Imports a module of an installed package, which a job is about to import."""

    module: str
    file: str  # of the top-level package, which tells two installations of it apart
    names: tuple[str, ...] = ()  # those after `from module import`

    @property
    def key(self) -> str:
        return " ".join(("import", self.module, *self.names))

    @property
    def is_torch(self) -> bool:
        return self.module.partition(".")[0] == "torch"

    def run(self) -> None:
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
