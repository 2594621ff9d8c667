"""Loading: every rank reads and checks all that it needs, and only then does any change a thing."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from .._training.fsdp_tensor import FSDPTensor
from .._training.rollback import restored_on_error
from .._training.slots import flats_of
from . import directory, generators, optimizer_state
from .extra import Extra
from .model_state import ModelState
from .ranks import Ranks
from .reader import Reader


def load(
    ranks: Ranks,
    path: Path,
    model: nn.Module,
    optimizer: Optimizer | None,
    extra: Extra,
    missing_ok: bool,
) -> bool:
    found, state = ranks.together(lambda: (directory.find(path, missing_ok), ModelState(model)))
    _require_same_call(ranks, path, found.data.name if found else None, optimizer is not None)
    if found is None:
        return False
    reader = Reader(found, ranks)
    names = {name for of_rank in ranks.gather(lambda: state.all_names) for name in of_rank}
    ranks.together(lambda: state.check(reader, names))
    packed = ranks.together(
        lambda: optimizer_state.read(reader, state, optimizer) if optimizer else {}
    )
    staged, kept, extra_states = ranks.together(
        lambda: (state.read(reader), state.hooks.read(reader), extra.read(reader, state))
    )
    _rejoin_shards((staged, kept, extra_states), model)
    resumes = optimizer is not None and reader.same_size
    random_states: Any = ranks.together(lambda: reader.value(generators.KEY) if resumes else {})

    # The user's own code goes first, since it may still refuse.
    with (
        generators.restored_on_error(model),
        restored_on_error([*state.with_extra_state, *state.hooks.modules]),
        extra.restored_on_error(),
    ):
        ranks.together(lambda: state.apply_extra_state(staged))
        ranks.together(lambda: state.apply_with_hooks(staged, kept, reader))
        ranks.together(lambda: extra.apply(extra_states))
        ranks.together(lambda: generators.restore(model, random_states) if resumes else None)
        ranks.together(lambda: optimizer.load_state_dict(packed) if optimizer else None)
    # Also over what hooks have loaded, which they may have rounded.
    ranks.together(lambda: state.apply_tensors(staged, state.all_names))
    for flat in flats_of(model.modules()):
        for index in range(len(flat.parameters)):
            flat.note_load(index)
    return True


def _rejoin_shards(states: object, model: nn.Module) -> None:
    """Gives sharded tensors that were pickled in the user's state their process groups again."""
    cuts = {(cut.name, cut.edges): cut for flat in flats_of(model.modules()) for cut in flat.cuts}
    for value in tree_leaves(states):
        if isinstance(value, FSDPTensor):
            saved = value._run.cut
            value._run.join(cuts.get((saved.name, saved.edges), saved))


def _require_same_call(ranks: Ranks, path: Path, name: str | None, has_optimizer: bool) -> None:
    """`name` is that of the data directory which this rank found."""
    calls = ranks.gather(lambda: (name, str(path), has_optimizer))
    first_name, first_path, first_has_optimizer = calls[0]
    for rank, (other_name, other_path, other_has_optimizer) in enumerate(calls):
        if other_name != first_name:
            outcome = "found different checkpoints"
            if first_name is None or other_name is None:
                outcome = "did not both find a checkpoint"
            raise ValueError(
                f"Rank 0 and rank {rank} {outcome}, in {first_path} and {other_path}. Pass the "
                "same path on every rank, on a file system that they share, and do not save to "
                "it meanwhile."
            )
        if other_has_optimizer != first_has_optimizer:
            raise ValueError("Only some ranks passed an optimizer. Pass it on all, or on none.")
