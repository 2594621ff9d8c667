"""Stores values other than tensors as DCP does, and tells whether two ranks hold the same value."""

from __future__ import annotations

import hashlib
import io
import pickle
from typing import Any

import torch

from .._training.fsdp_tensor import FSDPTensor, View
from .pieces import Key, dotted

_BLOCK_BYTES = 16 << 20


def _plain(value: Any) -> Any:
    # A schedule written with numpy leaves its scalars in the groups.
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(_plain(item) for item in value)
    if type(value) is dict:
        return {name: _plain(item) for name, item in value.items()}
    return value


def encode(key: Key, value: object) -> tuple[bytes, bytes]:
    """The value's record, and its digest."""
    stream = io.BytesIO()
    try:
        torch.save(_plain(value), stream)
        decoded = decode(stream.getvalue())  # better refused now than when it is needed
    except Exception as error:
        raise TypeError(
            f"Cannot save {dotted(key)}: its {type(value).__name__} would not load without "
            "running code. Use tensors, numbers, strings, lists and dicts, or allow the class "
            "with torch.serialization.add_safe_globals."
        ) from error
    return stream.getvalue(), digest(decoded)


def decode(raw: bytes, *, keep_on_gpu: bool = False) -> Any:
    """With `keep_on_gpu`, tensors that were saved from a GPU go to the current one, if any."""
    places: str | dict[str, str] = "cpu"
    if keep_on_gpu and torch.cuda.is_available():
        current = f"cuda:{torch.cuda.current_device()}"
        places = {f"cuda:{number}": current for number in range(128)}  # DeviceIndex is an int8
    return torch.load(io.BytesIO(raw), map_location=places, weights_only=True)


def digest(value: object) -> bytes:
    """Equal for equal values. Their pickles also depend on devices, identities and set order."""
    hasher = hashlib.sha256(type(value).__name__.encode())
    if isinstance(value, FSDPTensor):
        run = value._run
        hasher.update(digest((run.shard, run.cut.edges, str(View.of(value)))))
    elif isinstance(value, torch.Tensor):
        hasher.update(digest((str(value.dtype), tuple(value.shape), vars(value))))
        hasher.update(elements_digest(value))
    elif isinstance(value, dict):
        hasher.update(b"".join(map(digest, value.items())))
    elif isinstance(value, (list, tuple)):
        hasher.update(b"".join(map(digest, value)))
    elif isinstance(value, (set, frozenset)):
        hasher.update(b"".join(sorted(map(digest, value))))
    else:
        hasher.update(pickle.dumps(value))
    return hasher.digest()


def elements_digest(tensor: torch.Tensor) -> bytes:
    """Of the bytes of a plain tensor, which are copied to the CPU a block at a time."""
    hasher = hashlib.sha256()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.numel():
        flat = tensor.detach().to_dense().resolve_conj().resolve_neg().reshape(-1)
        for block in flat.split(_BLOCK_BYTES // flat.element_size()):
            buffer = bytearray(block.nbytes)
            torch.frombuffer(buffer, dtype=block.dtype).copy_(block)
            hasher.update(buffer)
    return hasher.digest()
