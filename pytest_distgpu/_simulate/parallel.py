"""Copies between the GPUs of one process, for `torch.cuda.comm` and `nn.DataParallel`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def broadcast(tensor: Tensor, devices: list[int]) -> list[Tensor]:
    return [tensor.cuda(device) for device in devices]


def broadcast_coalesced(tensors: list[Tensor], devices: list[int], size: int) -> list[list[Tensor]]:
    return [[tensor.cuda(device) for tensor in tensors] for device in devices]


def scatter(
    tensor: Tensor, devices: list[int], sizes: list[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(sizes, dim)
    return [chunk.cuda(device) for chunk, device in zip(chunks, devices, strict=False)]


def gather(tensors: list[Tensor], dim: int, destination: int) -> Tensor:
    return torch.cat(
        [tensor.to("cpu" if destination == -1 else destination) for tensor in tensors], dim
    )


def broadcast_out(tensor: Tensor, targets: list[Tensor]) -> list[Tensor]:
    return [target.copy_(tensor) for target in targets]


def scatter_out(tensor: Tensor, targets: list[Tensor], dim: int, streams: Any) -> list[Tensor]:
    chunks = tensor.split([target.size(dim) for target in targets], dim)
    return [target.copy_(chunk) for target, chunk in zip(targets, chunks, strict=True)]


def gather_out(tensors: list[Tensor], target: Tensor, dim: int) -> Tensor:
    return target.copy_(gather(tensors, dim, target.get_device()))
