"""Run tests on fresh distributed PyTorch ranks. Importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

from ._core import isolation as _isolation  # noqa: F401  (first: it loads all other modules)
from ._core.errors import RankFailure
from ._item.fixture_rules import once, per_rank

if TYPE_CHECKING:
    from ._api import run, run_script
    from ._check.kernels import record_collectives
    from ._parity import ParityError, assert_parity, assert_partitioned, assert_replicated
    from ._rank.group import Comms
    from ._resume.api import assert_resumes
    from ._resume.errors import ResumeError

__all__ = [
    "Comms",
    "ParityError",
    "RankFailure",
    "ResumeError",
    "assert_parity",
    "assert_partitioned",
    "assert_replicated",
    "assert_resumes",
    "once",
    "per_rank",
    "record_collectives",
    "run",
    "run_script",
]

# Loaded on first use, so that a run with no distributed test pays for none of them.
_HOMES = {
    "Comms": "._rank.group",
    "ParityError": "._parity",
    "ResumeError": "._resume.errors",
    "assert_parity": "._parity",
    "assert_partitioned": "._parity",
    "assert_replicated": "._parity",
    "assert_resumes": "._resume.api",
    "record_collectives": "._check.kernels",
    "run": "._api",
    "run_script": "._api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
