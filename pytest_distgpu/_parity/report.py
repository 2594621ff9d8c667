"""The error, and its wording."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from .compare import Difference
from .data_parallel import DataSplit

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_DROPOUTS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)

OWN_TOKENS = (
    "The bug is in the loss: one process gets the same wrong numbers from the ranks' slices. If it "
    "is a mean over each rank's own tokens, a token weighs more on a rank that has fewer. Divide "
    "by a count over all ranks of the data-parallel group:\n"
    "  count = mask.sum()\n"
    "  dist.all_reduce(count)\n"
    "  loss = (token_losses * mask).sum() * dist.get_world_size() / count\n"
    "If it is not, the samples of a batch affect each other's loss."
)
SUMMED = (
    "The bug is in the loss: it is a sum over the samples, and the ranks' gradients are averaged, "
    "so they shrink as ranks are added. Return the mean."
)
SAMPLES_INTERACT = (
    "The bug is in the loss or the model: one process gets the same wrong numbers from the ranks' "
    "slices. The samples of a batch affect each other, as in a contrastive loss or a statistic of "
    "the batch, and a rank sees only its own. Gather them in forward_backward, or use a mean over "
    "samples."
)
BUFFER = (
    "In one process this buffer does not depend on which rank's samples the model sees, so every "
    "rank must have the same value."
)
MADE_UP = (
    "This gradient was made up: it is zero for every other parameter. The norm must count each "
    "element once, over all ranks, and the clip must scale each."
)
NOT_FINITE = (
    "Training in one process gives NaN or infinity here, so there is nothing to compare with. "
    "Check the batches and loss_fn, or lower the learning rate."
)
NONE_IS_NOT_ZERO = (
    "None and zeros are different gradients: an optimizer skips the first, and applies weight "
    "decay and momentum to the second."
)
OPTIMIZER = (
    "The gradients agreed, so look at the update: the parameters that the optimizer holds, and "
    "how their new values reach the model. An optimizer that needs whole tensors or their shapes "
    "cannot work on flat shards."
)
LOWER_PRECISION = (
    "If the wrapper is meant to compute in a lower precision, pass a tolerance to match, such as "
    "rtol=0.05 for bfloat16."
)
PARITY_STATE = (
    "A wrapper that keeps parameters in a form of its own shows them through a method "
    "parity_state(), which returns {name: (whole weight, whole gradient or None)}."
)
NOT_COPIES = (
    "The layout is found by calling parallelize on a model whose elements are numbered. That works "
    "for weights that are cut, moved or padded, but not for those that are rescaled, cast to a "
    f"narrower dtype, or taken from anywhere but the argument. {PARITY_STATE}"
)
CHANGED_WEIGHTS = (
    f"The module does not start with plain copies of the model's weights. {PARITY_STATE}"
)
FORWARD_DIFFERS = "The forward pass is already wrong, though by too little to show in the loss."
NOT_REPEATED = (
    "The same batch gave another loss when it ran again, so look for state that outlives a forward "
    "pass, or for a race."
)
LOCAL_CLIPPING = (
    "The module has no method clip_grad_norm_(max_norm), so torch's function ran, which sees only "
    "this rank's shards. Give it one that clips as your training does, and returns the norm."
)
SYNC_IN_EVERY_BATCH = (
    "The module has no method no_sync(), so forward_backward ran alike for each batch of the step. "
    "If it sums or scales the gradients, it has done so again to those of earlier batches."
)
_BEFORE_TRAINING = "step 0 (before training)"
_MOST_RUNS = 6  # lines of agreeing and differing gradients


class ParityError(AssertionError):
    """Training with the wrapper differs from training in one process."""

    __module__ = "pytest_distgpu"


def name_some(names: Sequence[str], *, quote: bool = True) -> str:
    """Lists the first few names, and counts the rest."""
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr if quote else str, names[:3])) + more


def name_ranks(ranks: Sequence[int]) -> str:
    """Returns "rank 1" or "ranks 1, 2"."""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def unequal_at_start(names: Sequence[str]) -> str:
    """The note for ranks whose models were not seeded alike."""
    return (
        f"The ranks were given different values of {name_some(names)}, and the wrapper did not "
        "take rank 0's. If it is not meant to broadcast them, call torch.manual_seed(0) before "
        "building the model."
    )


def clipped_again(max_norm: float, lower: float) -> str:
    """The note for the second clip of a step."""
    return (
        f"max_norm={max_norm:g} clips little or nothing here, so the gradients were clipped again, "
        f"to {lower:.3g}."
    )


def randomness(model: nn.Module) -> str:
    """The note for a step that drew random numbers."""
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, _DROPOUTS) and module.training and module.p
    ]
    where = f" (dropout in {name_some(names)})" if names else ""
    return (
        f"The step drew random numbers{where}. Dropout and other noise have no single-process "
        "equal: set the rate to 0 or call model.eval()."
    )


def batch_statistics(model: nn.Module) -> str | None:
    """The note for a model that normalizes over the batch, or None for any other."""
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, _BATCH_NORMS) and (module.training or module.running_mean is None)
    ]
    if not names:
        return None
    return (
        f"The model uses batch statistics ({name_some(names)}), which have no single-process "
        "equal, since each rank sees only its slice. Use running statistics (eval()), LayerNorm "
        "or GroupNorm."
    )


def _data_parallel_fix(split: DataSplit) -> str:
    if split.slices < len(split.slice_of_rank):
        return (
            "Check data_parallel=: it must be the group that this rank averages its gradients "
            "over, not that of its tensor, context or pipeline parallelism."
        )
    return (
        "This looks like model parallelism, but the batch was split over all ranks. Pass "
        "data_parallel=False, or this rank's data-parallel group if there is one."
    )


def slices_are_mixed(split: DataSplit) -> str:
    """The note for ranks that compute together, though they were given different samples."""
    return (
        "A rank's loss depends on the samples that other ranks are given. "
        f"{_data_parallel_fix(split)} If the split is right, the model mixes up the ranks' samples."
    )


def gradient_border(backward_order: Sequence[str], wrong: Collection[str | None]) -> str:
    """Lists the runs of agreeing and differing gradients, with the names at each end."""
    lines = []
    for differs, run in itertools.groupby(backward_order, lambda name: name in wrong):
        names = list(map(repr, run))
        if len(names) > 6:
            names[2:-2] = [f"({len(names) - 4} more)"]
        lines.append(f"  {'differ' if differs else 'agree':6}  {', '.join(names)}")
    if len(lines) > _MOST_RUNS + 1:
        lines[_MOST_RUNS:] = ["  and so on"]
    return "\n".join(["The gradients, from the loss back to the input:", *lines])


class Match(enum.Enum):
    """How the ranks' outputs of one module compare with the reference's, from best to worst."""

    EQUAL = enum.auto()
    EQUAL_AS_CUT = enum.auto()  # the ranks of each slice hold its values, in an unknown layout
    EQUAL_AS_SUM = enum.auto()
    MISPLACED = enum.auto()  # all ranks together hold the values, but not each its own
    REORDERED = enum.auto()
    DIFFERENT = enum.auto()


_IF_AGREES: dict[Match | None, str] = {
    Match.EQUAL_AS_SUM: ", but only once it is summed over the ranks",
    Match.MISPLACED: ", but on other ranks than its samples, which is right only for an expert",
}
_IF_DIFFERS: dict[Match | None, str] = {
    Match.MISPLACED: ", whose values are all there, but on other ranks than they belong to",
    Match.REORDERED: ", which has its values in another order",
}


@dataclass(frozen=True)
class OutputBorder:
    """The last module whose output agreed, and the first whose output did not."""

    last: str | None
    first: str | None
    last_match: Match | None
    first_match: Match | None

    def __str__(self) -> str:
        agreed = "none"
        if self.last is not None:
            agreed = _name_module(self.last) + _IF_AGREES.get(self.last_match, "")
        if self.first is not None:
            differs = _name_module(self.first) + _IF_DIFFERS.get(self.first_match, "")
        elif self.last_match is Match.EQUAL_AS_CUT:
            differs = (
                "none, but the ranks hold parts of the last, which were compared in any order. "
                "Check that each has its own part, in order, and then how the loss is computed"
            )
        else:
            differs = "none, so look at how the loss is computed from the output"
        return (
            "The modules' outputs, from the input to the loss:\n"
            f"  last that agrees:    {agreed}\n"
            f"  first that differs:  {differs}"
        )


def _name_module(path: str) -> str:
    return repr(path) if path else "the model itself"


def slice_without_loss(step: int, ranks: Sequence[int], split: DataSplit) -> ParityError:
    """The error for a slice of the batch that no rank returned a loss for."""
    return ParityError(
        f"step {step}: forward_backward returned no loss for the slice of the batch on "
        f"{name_ranks(ranks)}\n{_data_parallel_fix(split)}"
    )


def misshapen(name: str, rank: int, shape: list[int], expected: list[int]) -> ParityError:
    """The error for a weight from parity_state() that is not whole."""
    detail = f"wrapped: shape {shape}; one process: shape {expected}"
    return error(0, [rank], Difference(f"the weight {name!r}", detail), 0, [PARITY_STATE])


def not_copies(local_names: Sequence[str], rank: int) -> ParityError:
    """The error for parameters of the wrapped model that come from no element of the plain one."""
    return ParityError(
        f"{_BEFORE_TRAINING}: the weights in {name_some(local_names)} on rank {rank} are not plain "
        f"copies of the model's\n{NOT_COPIES}"
    )


def unheld(masks: Mapping[str, torch.Tensor], altered: Sequence[str]) -> ParityError:
    """The error for elements that no rank holds. `masks` marks them, by parameter."""
    (name, mask), *others = masks.items()
    lines = [f"{_BEFORE_TRAINING}: no rank holds {'' if mask.all() else 'all of '}{name!r}"]
    if not mask.all():
        count, first = int(mask.sum()), mask.nonzero()[0].tolist()
        lines.append(f"  {count} of {mask.numel()} elements are missing, the first at {first}")
    if others:
        lines.append(
            f"  also missing, in whole or in part: {name_some([name for name, _ in others])}"
        )
    if altered:
        lines.append(f"The weights in {name_some(altered)} are not plain copies. {NOT_COPIES}")
    else:
        lines.append(
            "Each element must be in the parameters() of the module that parallelize returns, on "
            f"at least one rank. {PARITY_STATE}"
        )
    return ParityError("\n".join(lines))


def error(
    step: int, ranks: Sequence[int], found: Difference, others: int, notes: Sequence[str]
) -> ParityError:
    """The error for a number that differs from the reference's."""
    when = f"step {step}" if step else _BEFORE_TRAINING
    where = f"rank {ranks[0]}"
    if len(ranks) > 1:
        where += f" (and on {name_ranks(ranks[1:])})"
    lines = [f"{when}: {found.what} differs from single-process training on {where}"]
    lines += [f"  {line}" for line in found.detail.splitlines()]
    if others:
        lines.append(f"  {others} more {'differ' if others > 1 else 'differs'} at this point")
    return ParityError("\n".join([*lines, *notes]))
