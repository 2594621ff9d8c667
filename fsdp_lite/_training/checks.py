"""What a model must be like for any kind of data parallelism."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn


def require_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected an nn.Module to wrap, not {type(module).__name__}")
    for name, child in module.named_modules():
        if type(child).__name__ == "DistributedDataParallel":  # ours or torch's
            raise ValueError(
                f"{name or 'the module'!r} is already wrapped by DDP. Wrap the plain model, once."
            )
        if isinstance(child, nn.Embedding | nn.EmbeddingBag) and child.max_norm is not None:
            raise ValueError(
                f"{name or 'the module'!r} has max_norm, so each rank would rescale other rows "
                "of its weight. Leave max_norm out, and normalize the embedding's output."
            )


def require_ordinary(tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    for name, tensor in tensors:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name!r} has no shape yet: run one forward before wrapping")
        if type(tensor.data) is not torch.Tensor or tensor.layout != torch.strided:
            raise TypeError(
                f"{name!r} is a {type(tensor.data).__name__} with layout {tensor.layout}; only "
                "plain dense tensors are supported"
            )


def describe(tensors: Iterable[tuple[str, torch.Tensor]]) -> list[str]:
    return [
        f"{name!r} of shape {tuple(t.shape)} ({t.dtype}, requires_grad={t.requires_grad})"
        for name, t in tensors
    ]
