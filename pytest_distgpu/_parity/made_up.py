"""Writes made-up gradients into a wrapped model, however it has laid them out.

Each element of the ranks' own `.grad` tensors is given a number of its own. Reading the gradients
back in the usual way then shows which parameter each element belongs to. As in `probe.py`, a narrow
dtype takes several rounds, each for the next bits.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

from . import exchange
from .compare import dense
from .layout import Layout
from .probe import precision
from .wrappers import WrappedModel


class MadeUpGradients:
    """A context manager that puts the real gradients back on leaving."""

    def __init__(self, wrapped: WrappedModel, layout: Layout) -> None:
        self._wrapped, self._layout = wrapped, layout
        self._tensors = wrapped.local_gradients()
        self._real = [tensor.clone() for tensor in self._tensors]
        # For each parameter, the tensors that hold some of it, each with a mask of those elements.
        self._places: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        self._filled: str | None = None

    def __enter__(self) -> MadeUpGradients:
        return self

    def __exit__(self, *exception: object) -> None:
        for tensor, real in zip(self._tensors, self._real, strict=True):
            tensor.copy_(real)

    def writable(self, names: Sequence[str]) -> list[str]:
        """Zeroes all gradients, and returns those of `names` that can be filled. Collective.

        There are none if the wrapper keeps gradients elsewhere than in `.grad`, scales them, or has
        a copy of one that it does not show.
        """
        has_hidden = self._find_places()
        stray = any(dense(values).any() for _, values in self._read_back())
        self._fill(list(self._places), 1)
        wrong = [name for name, values in self._read_back() if (dense(values) != 1).any()]
        self._fill(list(self._places), 0)
        by_rank = exchange.gather(list(names) if stray or has_hidden else wrong)
        return [name for name in names if not any(name in wrong for wrong in by_rank)]

    def fill_only(self, name: str, value: float) -> None:
        """Makes one parameter's gradient `value` throughout, and leaves all others zero."""
        if self._filled is not None:
            self._fill([self._filled], 0)
        self._fill([name], value)
        self._filled = name

    def read(self, name: str) -> torch.Tensor:
        """Returns this rank's elements of one parameter's gradient, flat and on the CPU."""
        parts = [tensor[mask].cpu() for tensor, mask in self._places.get(name, ())]
        return torch.cat(parts) if parts else torch.empty(0, device="cpu")

    def _fill(self, names: Sequence[str], value: float) -> None:
        for name in names:
            for tensor, mask in self._places.get(name, ()):
                tensor.masked_fill_(mask, value)

    def _read_back(self) -> list[tuple[str, torch.Tensor]]:
        shards = self._layout.shards(self._wrapped.gradients())
        names = self._layout.first_names
        return [(names[shard.name], shard.values) for shard in shards if shard.values is not None]

    def _find_places(self) -> bool:
        """Leaves the gradients zero. Returns whether a real one lies where nothing is read from."""
        sizes = [tensor.numel() for tensor in self._tensors]
        own_bits = min((precision(tensor.dtype) for tensor in self._tensors), default=23)
        totals, widths = zip(*exchange.gather([sum(sizes), own_bits]), strict=True)
        first, bits = sum(totals[: dist.get_rank()]), min(widths)
        names: list[str] = []
        numbers: list[torch.Tensor] = []  # for each tensor that is read back
        for shift in range(0, sum(totals).bit_length(), bits):
            start = first
            for tensor in self._tensors:
                own = torch.arange(start, start + tensor.numel(), device="cpu")
                tensor.copy_(((own >> shift) % (1 << bits)).view(tensor.shape))
                start += tensor.numel()
            for count, (name, values) in enumerate(self._read_back()):
                digits = dense(values).real.flatten().cpu().nan_to_num(0, 0, 0).long()
                if shift:
                    numbers[count] += digits << shift
                else:
                    names.append(name)
                    numbers.append(digits)

        distinct = list(dict.fromkeys(names))
        owners = torch.full((sum(sizes),), -1, dtype=torch.int32, device="cpu")
        for name, found in zip(names, numbers, strict=True):
            owners[found[(found >= first) & (found < first + len(owners))] - first] = (
                distinct.index(name)
            )
        for tensor, part in zip(self._tensors, owners.split(sizes), strict=True):
            tensor.zero_()
            for owner in part.unique_consecutive().unique().tolist():
                if owner >= 0:  # else padding
                    mask = (part == owner).view(tensor.shape).to(tensor.device)
                    self._places.setdefault(distinct[owner], []).append((tensor, mask))
        pairs = zip(self._real, owners.split(sizes), strict=True)
        return any(real.flatten().cpu()[part < 0].any() for real, part in pairs)
