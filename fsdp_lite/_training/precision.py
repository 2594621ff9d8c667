"""Rounds a wide tensor to the weights' dtype at the operation that needs it, and no earlier.

Casting a unit's arguments on entry would also round those that never meet a weight: in bfloat16,
the time steps 999 and 1001 would both be 1000.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .gathered import tensors_among
from .structures import tensors_in


def _functions(names: str) -> dict[object, None]:
    """Each spelling of them: in `torch`, as a method, in `torch.linalg` and in `nn.functional`."""
    spaces = (torch, torch.Tensor, torch.linalg, nn.functional)
    found = (getattr(space, name, None) for space in spaces for name in names.split())
    return dict.fromkeys(filter(None, found))


# These refuse operands of two floating-point dtypes, which most functions promote.
_LAYERS = _functions(
    """linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot vdot inner einsum tensordot
    addmm addmv addbmm baddbmm multi_dot vecdot convolution conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d layer_norm group_norm instance_norm rms_norm
    prelu embedding_bag scaled_dot_product_attention multi_head_attention_forward
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"""
)
# So do these, in forward or in backward, but targets and coordinates are better left unrounded.
_EXACT = _functions(
    """mse_loss smooth_l1_loss huber_loss binary_cross_entropy grid_sample cdist cross lerp
    scatter scatter_add index_add index_copy index_put masked_scatter"""
)
# And these, which write to their first operand.
_WRITES = _functions(
    "__setitem__ index_put_ index_add_ index_copy_ scatter_ scatter_add_ masked_scatter_"
)


class RoundAtWeights(TorchFunctionMode):
    """Casts the operands of a function that needs one dtype, if one of them has the weights'."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if (func in _LAYERS or func in _EXACT or func in _WRITES) and kwargs.get("out") is None:
            operands = tensors_among([*args, *kwargs.values()])
            dtypes = [operand.dtype for operand in operands if operand.is_floating_point()]
            others = [dtype for dtype in dtypes if dtype != self.dtype]
            if others and len(others) < len(dtypes):
                dtype = self.dtype
                if func in _EXACT:
                    dtype = torch.promote_types(dtype, others[0])
                elif func in _WRITES:
                    dtype = dtypes[0]
                args = [_cast(value, dtype) for value in args]
                kwargs = {name: _cast(value, dtype) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def resume_rounding(dtype: torch.dtype | None) -> None:
    """For a checkpoint that recomputes in backward, where forward's modes are gone.

    Nothing has to end it: the engine restores all thread-local state after each node, with the
    ThreadLocalStateGuard in Engine::thread_main (torch/csrc/autograd/engine.cpp).
    """
    if dtype is not None and active_dtype() is None:
        RoundAtWeights(dtype).__enter__()  # type: ignore[no-untyped-call]


def active_dtype() -> torch.dtype | None:
    """That of the innermost RoundAtWeights."""
    for mode in reversed(torch.overrides._get_current_function_mode_stack()):
        if isinstance(mode, RoundAtWeights):
            return mode.dtype
    return None


def has_other_floats(value: object, dtype: torch.dtype) -> bool:
    """Whether a unit's arguments have a floating-point tensor that may need rounding."""
    return any(t.is_floating_point() and t.dtype != dtype for t in tensors_in(value))


def round_rnn_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """A forward pre-hook, since RNNBase.check_input compares dtypes before any operation does."""
    dtype = next(module.parameters()).dtype
    return _cast(args, dtype), {name: _cast(value, dtype) for name, value in kwargs.items()}


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.to(dtype)
    if isinstance(value, nn.utils.rnn.PackedSequence):
        return value.to(dtype)
    if type(value) in (list, tuple):
        return type(value)([_cast(item, dtype) for item in value])
    return value
