"""The error, and its wording."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from .compare import Difference

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_DROPOUTS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)

NOT_A_MEAN = (
    "The wrapper is not at fault: one process gets the same numbers from the ranks' slices, and "
    "others from the whole batch. loss_fn must be a mean over samples that do not affect each "
    "other: no sum, no batch statistics, no mean over a count of tokens that varies by slice."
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
HOOK = (
    "A wrapper that keeps parameters in a form of its own shows them through a method "
    "parity_state(), which returns {name: (whole weight, whole gradient or None)}."
)


class ParityError(AssertionError):
    """Training with the wrapper differs from training in one process."""

    __module__ = "pytest_distgpu"


def _some(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


def started_apart(names: Sequence[str]) -> str:
    return (
        f"The ranks were given different values of {_some(names)}, and the wrapper did not take "
        "rank 0's. If it is not meant to broadcast them, call torch.manual_seed(0) before "
        "building the model."
    )


def randomness(model: nn.Module) -> str:
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, _DROPOUTS) and module.training and module.p
    ]
    return (
        f"The step drew random numbers{f' (dropout in {_some(names)})' if names else ''}. Dropout "
        "and other noise have no single-process equal: set the rate to 0 or call model.eval()."
    )


def batch_statistics(model: nn.Module) -> str | None:
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, _BATCH_NORMS) and (module.training or module.running_mean is None)
    ]
    if not names:
        return None
    return (
        f"The model uses batch statistics ({_some(names)}), which have no single-process equal, "
        "since each rank sees only its slice. Use running statistics (eval()), LayerNorm or "
        "GroupNorm."
    )


def error(
    step: int, ranks: Sequence[int], found: Difference, others: int, notes: Sequence[str]
) -> ParityError:
    when = f"step {step}" if step else "step 0 (before training)"
    where = f"rank {ranks[0]}"
    if len(ranks) > 1:
        where += f" (and on rank{'s' * (len(ranks) > 2)} {', '.join(map(str, ranks[1:]))})"
    lines = [f"{when}: {found.what} differs from single-process training on {where}"]
    lines += [f"  {line}" for line in found.detail.splitlines()]
    if others:
        lines.append(f"  {others} more {'differ' if others > 1 else 'differs'} at this point")
    return ParityError("\n".join([*lines, *notes]))
