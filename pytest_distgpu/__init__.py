"""Run tests on fresh distributed PyTorch ranks. Importing this package does not import torch."""

from typing import TYPE_CHECKING, Any

from ._api import run, run_script
from ._check.kernels import record_collectives
from ._core.errors import RankFailure
from ._item.fixture_rules import once, per_rank
from ._rank.group import Comms

if TYPE_CHECKING:
    from ._parity import ParityError, assert_parity

__all__ = [
    "Comms",
    "ParityError",
    "RankFailure",
    "assert_parity",
    "once",
    "per_rank",
    "record_collectives",
    "run",
    "run_script",
]


def __getattr__(name: str) -> Any:
    # These two need torch, which a run with no distributed test must not pay for.
    if name in ("ParityError", "assert_parity"):
        from . import _parity

        return getattr(_parity, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
