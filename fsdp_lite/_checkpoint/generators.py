"""The global random generators of one rank: Python's, numpy's, and torch's on each device."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from .pieces import Key

KEY: Key = ("generators",)


def states(model: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {"python": random.getstate(), "cpu": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        state = numpy.random.get_state(legacy=False)
        found["numpy"] = tree_map_only(numpy.ndarray, numpy.ndarray.tolist, state)
    for name, device in _accelerators(model).items():
        found[name] = torch.get_device_module(device).get_rng_state(device)
    return found


def restore(model: nn.Module, saved: dict[str, Any]) -> None:
    """Sets those generators that both the job that saved and this one have."""
    random.setstate(saved["python"])
    torch.set_rng_state(saved["cpu"])
    if "numpy" in saved and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(saved["numpy"])
    for name, device in _accelerators(model).items():
        if name in saved:
            torch.get_device_module(device).set_rng_state(saved[name], device)


@contextlib.contextmanager
def restored_on_error(model: nn.Module) -> Iterator[None]:
    before = states(model)
    try:
        yield
    except BaseException:
        restore(model, before)
        raise


def _accelerators(model: nn.Module) -> dict[str, torch.device]:
    """The model's devices, or the current GPU. Named by order, as a rank may get others later."""
    devices = list(dict.fromkeys(p.device for p in model.parameters() if p.device.type != "cpu"))
    if not devices and torch.cuda.is_initialized():
        devices = [torch.device("cuda", torch.cuda.current_device())]
    return {f"{device.type} {number}": device for number, device in enumerate(devices)}
