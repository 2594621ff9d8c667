"""The two public functions, and the checks of their arguments."""

from __future__ import annotations

import os
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from .._training.stamps import adopt_state
from .ranks import Ranks


def save_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Saves the model, and the optimizer if given, in the directory `path`. Call it on every rank.

    Each rank writes only its own shards. A checkpoint already at `path` is replaced in one atomic
    step, so a save that fails or is killed leaves it whole. Other files there are left alone.
    """
    from .save import save  # DCP takes most of a second to import

    ranks = Ranks(model)
    checked = ranks.together(lambda: _checked(path, model, optimizer))
    ranks.together(lambda: adopt_state(optimizer) if optimizer else None)
    save(ranks, checked, model, optimizer)


def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Loads what `save_checkpoint` saved, at any world size and wrapping. Call it on every rank.

    Raises the same error on every rank, with the model and the optimizer unchanged:
    `FileNotFoundError` if there is no checkpoint, `ValueError` if it is damaged or does not fit.
    """
    from .load import load

    ranks = Ranks(model)
    load(ranks, ranks.together(lambda: _checked(path, model, optimizer)), model, optimizer)


def _checked(path: object, model: object, optimizer: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(
            f"path must be a str or a Path, not {type(path).__name__}. "
            "The arguments are (path, model, optimizer)."
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be the module itself, not {type(model).__name__}.")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}.")
    text = os.fsdecode(path)
    if not text or "://" in text:
        raise ValueError(f"path must name a directory on a mounted file system, not {text!r}.")
    return Path(text).expanduser()
