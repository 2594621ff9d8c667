"""Attention with its log-sum-exp, on CPU tensors of shape (batch, heads, length, features)."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

_aten = torch.ops.aten


@dataclass(frozen=True)
class Attention:
    """The options that a forward pass and its backward pass share."""

    scale: float | None
    causal: bool = False  # aligned at the top left
    bias: Tensor | None = None
    dropout: float = 0.0
    seed: int = 0

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self._suits_cpu_kernel(query, key, value):
            return _aten._scaled_dot_product_flash_attention_for_cpu.default(  # type: ignore[no-any-return]
                query, key, value, 0.0, self.causal, attn_mask=self.bias, scale=self.scale
            )
        scores = self._scores(query, key)
        sums = scores.logsumexp(-1).nan_to_num(neginf=0.0)  # a row may be masked throughout
        weights = (scores - sums[..., None]).exp() * self._kept(scores)
        return (weights @ _for_each_head(value, query)).to(query.dtype), sums

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, sums: Tensor
    ) -> tuple[Tensor, ...]:
        """The gradients of the query, key and value, and of the scores if there is a bias.

        Ring attention gives the `out` and `sums` of all keys with a part of them, so these are used
        as given.
        """
        if self.bias is None and self._suits_cpu_kernel(query, key, value):
            return _aten._scaled_dot_product_flash_attention_for_cpu_backward.default(  # type: ignore[no-any-return]
                grad, query, key, value, out, sums, 0.0, self.causal, scale=self.scale
            )
        weights = (self._scores(query, key) - sums[..., None]).exp()
        kept, grad = self._kept(weights), grad.float()
        through_values = grad @ _for_each_head(value, query).mT * kept
        grad_scores = weights * (through_values - (grad * out).sum(-1, keepdim=True))
        return (
            (grad_scores @ _for_each_head(key, query) * self._scale(query)).to(query.dtype),
            _for_each_group(grad_scores.mT @ query.float() * self._scale(query), key),
            _for_each_group((weights * kept).mT @ grad, value),
            grad_scores,
        )

    def _suits_cpu_kernel(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        """That kernel is quick, and its memory is linear in the length."""
        is_empty = not (query.numel() and key.numel())
        return not (self.dropout or is_empty) and query.shape[-1] == value.shape[-1]

    def _scale(self, query: Tensor) -> float:
        return query.shape[-1] ** -0.5 if self.scale is None else self.scale

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = query.float() @ _for_each_head(key, query).mT * self._scale(query)
        if self.bias is not None:
            scores += self.bias
        if self.causal:
            future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
            scores.masked_fill_(future, -torch.inf)
        return scores

    def _kept(self, weights: Tensor) -> Tensor | float:
        """What dropout multiplies each weight by."""
        if not self.dropout:
            return 1.0
        draws = torch.rand(weights.shape, generator=torch.Generator().manual_seed(self.seed))
        return (draws >= self.dropout) / max(1 - self.dropout, 1e-30)


def _for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    """Keys or values in float32, repeated for the query heads that share them."""
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _for_each_group(grad: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(grad, 1, (like.shape[1], -1)).sum(2).to(like.dtype)


def window(query: Tensor, key: Tensor, left: int | None, right: int | None) -> Tensor:
    """The bias of a sliding window, aligned at the bottom right. None is no limit."""
    rows, columns = query.shape[2], key.shape[2]
    ahead = torch.arange(columns) - torch.arange(columns - rows, columns)[:, None]
    hidden = torch.zeros(rows, columns, dtype=torch.bool)
    if left is not None:
        hidden |= ahead < -left
    if right is not None:
        hidden |= ahead > right
    return torch.zeros(rows, columns, dtype=query.dtype).masked_fill_(hidden, -torch.inf)
