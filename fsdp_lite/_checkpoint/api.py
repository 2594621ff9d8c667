"""The two public functions, and the checks of their arguments."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from .._training.optimizer_state import adopt_state
from .extra import Extra, Stateful
from .ranks import Ranks


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Stateful] | None = None,
) -> None:
    """Saves the model, and the optimizer if given, in the directory `path`. Call it on every rank.

    Each rank writes only its own shards, and whatever else it holds that the others do not. Its
    random generators are saved with the optimizer. A checkpoint already at `path` is replaced in
    one atomic step, so a save that fails or is killed leaves it whole. Other files are left alone.

    Args:
        extra: By name, other objects with `state_dict()` and `load_state_dict()`, such as a
            scheduler, a gradient scaler or a data loader.
    """
    from .save import save  # DCP takes most of a second to import

    ranks = Ranks(model)
    checked, objects = ranks.together(lambda: (_checked(path, model, optimizer), Extra(extra)))
    # On some ranks alone, it would part their ledgers for a save that is about to be refused.
    if all(ranks.gather(lambda: optimizer is not None)) and optimizer is not None:
        ranks.together(lambda: adopt_state(optimizer))
    save(ranks, checked, model, optimizer, objects)


def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Stateful] | None = None,
    missing_ok: bool = False,
) -> bool:
    """Loads what `save_checkpoint` saved, at any world size and wrapping. Call it on every rank.

    At the world size that saved it, each rank gets back what it held, and with the optimizer its
    random generators. Returns whether there was a checkpoint.

    Raises the same error on every rank, with nothing changed: `FileNotFoundError` if there is no
    checkpoint, `ValueError` if it is damaged or does not fit.

    Args:
        extra: The objects to load, under the names that they were saved with.
        missing_ok: Returns False if nothing has been saved at `path`, as on a job's first run.
    """
    from .load import load

    ranks = Ranks(model)
    checked, objects = ranks.together(lambda: (_checked(path, model, optimizer), Extra(extra)))
    return load(ranks, checked, model, optimizer, objects, missing_ok)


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
