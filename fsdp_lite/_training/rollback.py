"""Undoes a load that failed half way, whatever the modules' own loading code has done."""

from __future__ import annotations

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .fsdp_tensor import FSDPTensor


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


@contextlib.contextmanager
def restored_on_error(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Covers each module's own tensors, attributes and extra state, with copies in CPU memory."""
    extra_states = []
    for module in filter(has_extra_state, modules):
        with contextlib.suppress(Exception):  # what cannot be copied is left to the attributes
            extra_states.append((module, copy.deepcopy(module.get_extra_state())))
    values: list[Any] = [
        value
        for module in modules
        for value in (vars(module), *vars(module).values(), *module._buffers.values())
    ]
    values += [parameter for module in modules for parameter in module._parameters.values()]
    # Ranks that fail at different points must not seem to have made different writes.
    runs = [value._run for value in values if isinstance(value, FSDPTensor)]
    values += [vars(record) for run in runs for record in (run.writes, run.cut.ledger) if record]
    containers = [(v, v.copy()) for v in values if type(v) in (dict, OrderedDict, list, set)]
    values = [v._run.shard if isinstance(v, FSDPTensor) else v for v in values]
    found = dict.fromkeys(v for v in values if isinstance(v, torch.Tensor) and not v.is_meta)
    tensors = [(t, t.data, t.detach().to("cpu", copy=True)) for t in found]
    try:
        yield
    except BaseException:
        for module, state in extra_states:
            with contextlib.suppress(Exception):  # it may be what raised in the first place
                module.set_extra_state(state)
        for container, contents in containers:
            _refill(container, contents)
        with torch.inference_mode():
            for tensor, data, saved in tensors:
                tensor.data = data
                if not _unchanged(data, saved):  # some, such as expanded ones, cannot be written
                    data.copy_(saved)
        raise


def _unchanged(tensor: torch.Tensor, saved: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and torch.equal(tensor.cpu(), saved)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
