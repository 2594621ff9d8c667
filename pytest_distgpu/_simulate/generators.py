"""A random generator for each GPU.

Its state is a seed and an offset, laid out as CUDA's is, because DTensor edits the offset. Each
operator draws from a CPU generator that is seeded from the two.
"""

from __future__ import annotations

import contextlib
import secrets
import struct
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from .._core import settings
from . import gpus
from .gpus import CPU

_Plain = torch._C.Generator
_STATE = struct.Struct("=QQ")
_STEP = 4  # CUDA's offsets are multiples of this
_UNSEEDED = 67280421310721

# The dispatcher hands us a new Python object for the same generator.
_on_gpus: weakref.WeakValueDictionary[int, Generator] = weakref.WeakValueDictionary()


class _AnyGenerator(type(_Plain)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Plain)


class Generator(_Plain, metaclass=_AnyGenerator):
    """`torch.Generator`. For any device but a GPU, this makes torch's own."""

    _seed, _offset = _UNSEEDED, 0
    _device: torch.device
    _cdata: int

    def __new__(cls, device: Any = "cpu") -> Any:
        wanted = gpus.as_device(device)
        if wanted.type != "cuda":
            return _Plain(wanted)
        self = super().__new__(cls)
        self._device = wanted
        _on_gpus[self._cdata] = self
        return self

    def __init__(self, device: Any = "cpu") -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def manual_seed(self, seed: int) -> Generator:
        self._seed, self._offset = int(seed) % (1 << 64), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(53))._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Generator:
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        state = bytearray(_STATE.pack(self._seed, self._offset))
        return torch.frombuffer(state, dtype=torch.uint8).clone()

    def set_state(self, new_state: torch.Tensor) -> Generator:
        if new_state.dtype != torch.uint8 or not new_state.is_cpu:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if new_state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(bytes(new_state.tolist()))
        return self

    def clone_state(self) -> Generator:
        return Generator(self._device).manual_seed(self._seed).set_offset(self._offset)

    def __reduce__(self) -> Any:
        return Generator, (self._device,), vars(self)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)

    def advance(self) -> int:
        """The CPU seed of the next operator."""
        self._offset += _STEP
        return zlib.crc32(_STATE.pack(self._seed, self._offset))


def for_each_gpu() -> tuple[Generator, ...]:
    return tuple(Generator(index) for index in range(settings.simulated_gpus))


@contextlib.contextmanager
def drawing(place: int, given: Any) -> Iterator[None]:
    """Lets one operator draw from `given`, or else from the default generator of its place."""
    __tracebackhide__ = True
    own = None if given is None else _on_gpus.get(given._cdata)
    if given is not None and (own is None) != (place == CPU):
        expected, found = ("cpu", "cuda") if own else ("cuda", "cpu")
        raise RuntimeError(f"Expected a '{expected}' device type for generator but found '{found}'")
    if own is not None:
        _Plain.manual_seed(own, own.advance())
    if own is not None or place == CPU:
        yield
        return
    default: Any = torch.cuda.default_generators[place]
    saved = torch.default_generator.get_state()
    torch.default_generator.manual_seed(default.advance())
    try:
        yield
    finally:
        torch.default_generator.set_state(saved)
