"""Loading that needs no pytest. A template runs a step if it safely can; else each rank does."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
import warnings
from dataclasses import dataclass

from .._check import kernels
from .._core.errors import BadInput
from .._core.messages import Step

_done: set[str] = set()


def run_once(step: Step) -> None:
    if step.key not in _done:
        step.run()
        _done.add(step.key)


def is_done(step: Step) -> bool:
    return step.key in _done


@dataclass(frozen=True)
class ImportTorch:
    """Imports torch and attaches the collective check, on simulated GPUs if there are any."""

    simulated_gpus: int
    key = "torch"

    def run(self) -> None:
        import torch.distributed

        if not torch.distributed.is_available():
            raise BadInput("this torch was built without torch.distributed: install another")
        with contextlib.suppress(ImportError):
            import numpy.random  # noqa: F401  (we seed it)
        if self.simulated_gpus:
            from .. import _simulate

            _simulate.install(self.simulated_gpus)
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
                with contextlib.suppress(ImportError):  # some exist only in sys.modules
                    importlib.import_module(name)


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
