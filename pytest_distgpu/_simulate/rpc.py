"""RPC with device maps.

TensorPipe needs the driver to send a GPU tensor. So RPC's pickler sends such a tensor as a CPU one,
with the name of its worker and its device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

_DeviceMaps = dict[str, dict[torch.device, torch.device]]

# For each worker, which of our devices answers to which of its own.
_device_maps: list[_DeviceMaps] = []


def exchanging_device_maps(plain: Callable[..., Any]) -> Callable[..., Any]:
    """`_tensorpipe_exchange_and_check_all_device_maps`, whose maps the receiver needs."""

    @functools.wraps(plain)
    def exchange(name: str, count: int, own: _DeviceMaps, *args: Any) -> Any:
        reverse, devices = plain(name, count, own, *args)
        _device_maps[:] = own, reverse
        return reverse, devices

    return exchange


def with_gpu_tensors(reducers: dict[type, Any]) -> dict[type, Any]:
    """The dispatch table of RPC's pickler."""

    def reduce(tensor: torch.Tensor) -> Any:
        if not tensor.is_cuda:
            return reducers[torch.Tensor](tensor)
        # torch's ShardedTensor fills its shards after it has made their RRefs, and orders nothing.
        torch.cuda.current_stream(tensor.device).wait_stream(
            torch.cuda.default_stream(tensor.device)
        )
        sender = torch.distributed.rpc.get_worker_info().name
        return _to_mapped_device, (tensor.cpu(), sender, tensor.device)

    return {**reducers, torch.Tensor: reduce}


def _to_mapped_device(tensor: torch.Tensor, sender: str, theirs: torch.device) -> torch.Tensor:
    for maps in _device_maps:
        for ours, mapped in maps.get(sender, {}).items():
            if mapped == theirs:
                return tensor.to(ours)
    raise RuntimeError(
        "TensorPipe RPC backend only supports CPU tensors by default, please move your tensors to "
        "CPU before sending them over RPC, or call `set_device_map` on "
        f"`TensorPipeRpcBackendOptions` to explicitly configure device mapping. {sender} has no "
        f"mapping for {theirs}"
    )
