"""The fused cells of LSTMs and GRUs. Each forward pass keeps its gates in a workspace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> tuple[Tensor, ...]:
    gates = _with_bias(from_input, input_bias) + _with_bias(from_hidden, hidden_bias)
    take, keep, new, show = gates.chunk(4, 1)
    take, keep, new, show = take.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    next_cell = keep * cell + take * new
    return show * next_cell.tanh(), next_cell, torch.cat([take, keep, new, show], 1)


def _lstm_backward(
    grad_hidden: Tensor | None,
    grad_cell: Tensor | None,
    cell: Tensor,
    next_cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    take, keep, new, show = workspace.chunk(4, 1)
    squashed = next_cell.tanh()
    if grad_hidden is None:
        grad_hidden = torch.zeros_like(cell)
    total = _with_bias(grad_hidden * show * (1 - squashed.square()), grad_cell)
    parts = [
        total * new * take * (1 - take),
        total * cell * keep * (1 - keep),
        total * take * (1 - new.square()),
        grad_hidden * squashed * show * (1 - show),
    ]
    gates = torch.cat(parts, 1)
    return gates, total * keep, gates.sum(0) if has_bias else None


def _gru(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> tuple[Tensor, ...]:
    input_reset, input_keep, input_new = _with_bias(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _with_bias(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (input_reset + hidden_reset).sigmoid(), (input_keep + hidden_keep).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, hidden_new], 1)


def _gru_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, keep, new, hidden, hidden_new = workspace.chunk(5, 1)
    grad_keep = grad * (hidden - new) * keep * (1 - keep)
    grad_new = grad * (1 - keep) * (1 - new.square())
    grad_reset = grad_new * hidden_new * reset * (1 - reset)
    from_input = torch.cat([grad_reset, grad_keep, grad_new], 1)
    from_hidden = torch.cat([grad_reset, grad_keep, grad_new * reset], 1)
    biases = (from_input.sum(0), from_hidden.sum(0)) if has_bias else (None, None)
    return from_input, from_hidden, grad * keep, *biases


KERNELS: dict[str, Callable[..., Any]] = {
    "aten::_thnn_fused_lstm_cell": _lstm,
    "aten::_thnn_fused_lstm_cell_backward_impl": _lstm_backward,
    "aten::_thnn_fused_gru_cell": _gru,
    "aten::_thnn_fused_gru_cell_backward": _gru_backward,
}
