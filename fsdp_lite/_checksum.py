"""Checksums of tensors, by which ranks find out whether they hold the same values."""

from __future__ import annotations

import torch

_BLOCK = 1 << 18  # elements; it bounds the temporary memory
_ODD = 0x2545F4914F6CDD1D  # any large odd number mixes bits under wrapping multiplication
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """A non-negative int64 on the tensor's device that depends on each bit and on its position."""
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    bits = _bits(tensor)
    weights = torch.arange(1, min(len(bits), _BLOCK) + 1, device=tensor.device) * _ODD
    weights = (weights ^ (weights >> 29)) * _ODD | 1
    for block in bits.split(_BLOCK):
        wide = block.long()
        wide = wide ^ (wide >> 32)  # or two changes of sign in float64 would cancel
        total = total * _ODD + (wide * weights[: len(block)]).sum()
    return (total ^ (total >> 32)) & (2**62 - 1)


def quick_checksum(tensor: torch.Tensor) -> torch.Tensor:
    """A checksum that ignores positions. It takes one pass and no memory, as a step must."""
    bits = _bits(tensor)
    return bits.sum(dtype=bits.dtype).long()


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous().view(-1)
    if values.is_complex():
        values = torch.view_as_real(values).view(-1)
    return values.view(_INTEGERS[values.element_size()])
