"""Loading: every rank reads and checks all that it needs, and only then does any change a thing."""

from __future__ import annotations

from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from .._training.optimizers import follow_state
from .._training.rollback import restored_on_error
from . import optimizer_state
from .model_state import ModelState
from .ranks import Ranks
from .reader import Reader


def load(ranks: Ranks, path: Path, model: nn.Module, optimizer: Optimizer | None) -> None:
    reader, state = ranks.together(lambda: (Reader(path), ModelState(model)))
    sources = ranks.gather(lambda: (reader.data.name, str(path), optimizer is None))
    for rank, (name, other_path, without_optimizer) in enumerate(sources):
        if name != sources[0][0]:
            raise ValueError(
                f"Rank 0 and rank {rank} found different checkpoints, in {sources[0][1]} and "
                f"{other_path}. Pass the same path on every rank, and do not save to it meanwhile."
            )
        if without_optimizer != sources[0][2]:
            raise ValueError("Only some ranks passed an optimizer. Pass it on all, or on none.")
    ranks.together(lambda: state.check(reader))
    packed = ranks.together(
        lambda: optimizer_state.read(reader, state, optimizer) if optimizer else {}
    )
    staged = ranks.together(lambda: state.read(reader))
    # The model's own code goes first, since it may still refuse.
    with restored_on_error(state.with_extra_state):
        ranks.together(lambda: state.apply_extra_state(staged))
        ranks.together(lambda: optimizer.load_state_dict(packed) if optimizer else None)
    ranks.together(lambda: state.apply_tensors(staged))
    if optimizer is not None and any(shard.sharded for shard in state.shards.values()):
        follow_state(optimizer)
