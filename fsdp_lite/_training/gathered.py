"""The type of results that took all the shards of a tensor, such as `p.norm()` or `p @ q`.

Such a result is an ordinary dense tensor that each rank holds whole. It has a type of its own for
one reason: a program that takes it for this rank's part, and sums it over the ranks, must fail.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .guards import unguarded

# Those with which a program collects numbers in a tensor of its own.
_COLLECTING = {
    getattr(torch.Tensor, name)
    for name in """add_ __iadd__ sub_ __isub__ addcmul_ index_add_ scatter_add_
    copy_ fill_ __setitem__ index_put_ index_copy_ scatter_""".split()  # noqa: SIM905
}
_IDEMPOTENT = (dist.ReduceOp.MAX, dist.ReduceOp.MIN)


class _StandsForTensor(torch._C._TensorMeta):
    def __instancecheck__(cls, instance: object) -> bool:
        """As for the type of a plain result. `assert_close` compares only related types."""
        return isinstance(instance, torch.Tensor)


class GatheredTensor(torch.Tensor, metaclass=_StandsForTensor):
    """What is computed from it has this type too, unless a larger plain tensor takes part.

    So the type stays with the numbers that a program derives, and does not spread to its data.
    """

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            # AOTAutograd's _AnalyzeCustomOpInputOutputMode fails on such a subclass in a graph.
            return torch.compiler.disable(cls.__torch_function__)(func, types, args, kwargs)
        with unguarded():
            _require_no_sum_over_ranks(func, kwargs)
            result = func(*args, **kwargs)
            operands = list(tensors_among((*args, *kwargs.values())))
            largest = max((t.numel() for t in operands if type(t) is cls), default=1)
            if func in _COLLECTING or kwargs.get("out") is not None:
                mark_with_bases([kwargs.get("out", args[0])])
            elif all(t.numel() <= largest for t in operands):
                new = [t for t in tensors_among([result]) if all(t is not o for o in operands)]
                mark(new)
        return result

    # torch's own methods treat a subclass differently.

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(torch.Tensor))

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(torch.Tensor), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_leaf().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def _plain_leaf(self) -> torch.Tensor:
        with unguarded():
            return self.detach().requires_grad_(self.requires_grad)


def mark(values: Iterable[object]) -> None:
    """Makes a GatheredTensor of each plain tensor among the values, in place."""
    for tensor in tensors_among(values):
        if type(tensor) is torch.Tensor:
            tensor.__class__ = GatheredTensor


def mark_with_bases(targets: Iterable[object]) -> None:
    """Marks tensors that were written to, and those that they are views of."""
    mark([tensor, tensor._base] for tensor in tensors_among(targets))


def tensors_among(values: Iterable[object]) -> Iterator[torch.Tensor]:
    """The tensors among an operator's arguments or results, those in lists too."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_among(value)


def _require_no_sum_over_ranks(func: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    __tracebackhide__ = True
    module = getattr(func, "__module__", None)
    if module not in (dist.distributed_c10d.__name__, "torch._ops._c10d_functional"):
        return
    if func.__name__ == "broadcast" or kwargs.get("op") in _IDEMPOTENT:
        return
    raise RuntimeError(
        f"{func.__name__}() was given a value that comes from whole FSDP parameters or gradients. "
        "It already covers every rank's elements, so a sum over the ranks would count each several "
        "times. Leave the call out, or compute this rank's part from fsdp_lite.local_shard(p). To "
        "send the value as it is, pass value.as_subclass(torch.Tensor)."
    )
