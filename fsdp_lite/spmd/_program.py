"""A planned function: look at it anywhere, run it on ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._checksum import checksum
from .._sharding.move import take_local
from .._sharding.placements import ProcessMesh
from .._sharding.tensor import ShardedTensor
from .._sharding.world import check_in_world, default_group
from ._execute import Instruction, Locals, execute, prepare
from ._graph import substitute
from ._listing import Collective, Listing, Op, Value
from ._table import collectives_of, table


class Program:
    """What `trace` returns. It prints as a table of ops, layouts and collectives."""

    def __init__(self, listing: Listing, mesh: ProcessMesh) -> None:
        self.mesh = mesh
        self._listing = listing
        self._prepared: dict[tuple[int, torch.device], list[Instruction]] = {}

    @property
    def inputs(self) -> dict[str, Value]:
        return dict(self._listing.inputs)

    @property
    def output(self) -> Any:
        """The result's Value, or Values nested as the function's result is."""
        return self._listing.result

    @property
    def grads(self) -> dict[str, Value]:
        """By name, the gradient of each input that requires one."""
        return dict(self._listing.grads)

    @property
    def ops(self) -> list[Op]:
        return [step for step in self._listing.steps if isinstance(step, Op)]

    @property
    def collectives(self) -> list[Collective]:
        return [found for step in self._listing.steps for found in collectives_of(step)]

    def find(self, name: str) -> list[Op]:
        """The ops of that ATen name, such as `"stack"`, in the order of `ops`."""
        wanted = f".{name}."
        return [op for op in self.ops if wanted in f".{op.target}."]

    def run(self, /, **inputs: Tensor | ShardedTensor) -> tuple[Any, dict[str, ShardedTensor]]:
        """Run forward and backward. Returns the result, and the gradients by input name.

        Every rank of the world calls it. A plain tensor is the whole, and equal on all ranks,
        which the first run checks.
        """
        listing = self._listing
        check_in_world(max(self.mesh.ranks), self.mesh)
        device = _check_inputs(listing.inputs, inputs)
        key = (default_group().rank(), device)
        if key not in self._prepared:
            _require_equal_wholes(listing, inputs)
            self._prepared[key] = prepare(listing, *key)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            tensors = Locals(
                (value, _local(inputs[name], value)) for name, value in listing.inputs.items()
            )
            tensors.update((value, whole.to(device)) for value, whole in listing.constants.items())
            given = list(tensors.values())
            execute(self._prepared[key], tensors)
            taken = {tensor.untyped_storage().data_ptr() for tensor in given}

            def hand_over(value: Value) -> ShardedTensor:
                # Results are the caller's to change, so they share memory with nothing.
                local = tensors[value].resolve_conj().resolve_neg().contiguous()
                storage = local.untyped_storage()
                if storage.data_ptr() in taken or storage.nbytes() > local.nbytes:
                    local = local.clone()
                taken.add(local.untyped_storage().data_ptr())
                return ShardedTensor._wrap(local, value.layout)

            result, grads = substitute(Value, hand_over, (listing.result, listing.grads))
        return result, grads

    def __repr__(self) -> str:
        return table(self._listing, self.mesh)

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._listing, self.mesh)


def _local(given: Tensor | ShardedTensor, value: Value) -> Tensor:
    if isinstance(given, ShardedTensor):
        return given._local
    return take_local(given.detach(), value.layout).contiguous()


def _require_equal_wholes(listing: Listing, inputs: Mapping[str, Tensor | ShardedTensor]) -> None:
    """Each rank takes its own part of a whole input, so unequal ones would give a mix of them."""
    ordered = ((name, inputs[name]) for name in listing.inputs)
    wholes = [(repr(name), given) for name, given in ordered if isinstance(given, Tensor)]
    for constant in listing.constants.values():
        wholes.append((f"a tensor of shape {tuple(constant.shape)} from outside", constant))
    if not wholes or default_group().size() == 1:
        return
    sums = [str(checksum(whole).item()) for _, whole in wholes]
    if unequal := [
        name for (name, _), differs in zip(wholes, _compare(sums), strict=True) if differs
    ]:
        raise ValueError(
            f"the ranks have different values for {', '.join(unequal)}, but a plain tensor is "
            "the whole input. Pass the same on every rank, spread rank 0's with shard_tensor(), or "
            "wrap each rank's own part with ShardedTensor.from_local()"
        )


def _compare(texts: list[str]) -> list[bool]:
    """Whether each text differs between ranks.

    They meet in the store, so that `run` makes only the collectives that the program lists.
    """
    store: Any = dist.distributed_c10d._get_default_store()
    group = default_group()
    turn = store.add(f"fsdp_lite/wholes/turns of {group.rank()}", 1)
    prefix = f"fsdp_lite/wholes/{turn}"
    first = store.compare_set(f"{prefix}/first", "", " ".join(texts)).decode().split()
    unequal = [index for index, text in enumerate(texts) if first[index : index + 1] != [text]]
    store.append(f"{prefix}/unequal", " " + " ".join(map(str, unequal)))
    if store.add(f"{prefix}/count", 1) == group.size():
        store.set(f"{prefix}/all", store.get(f"{prefix}/unequal"))
    anywhere = store.get(f"{prefix}/all").decode().split()
    return [str(index) in anywhere for index in range(len(texts))]


def _check_inputs(specs: Mapping[str, Value], inputs: Mapping[str, Any]) -> torch.device:
    if inputs.keys() != specs.keys():
        missing = [f"{name!r} is missing" for name in specs if name not in inputs]
        extra = [f"{name!r} is unknown" for name in inputs if name not in specs]
        raise TypeError(f"the program takes the inputs {list(specs)}: {', '.join(missing + extra)}")
    for name, spec in specs.items():
        given = inputs[name]
        if not isinstance(given, Tensor | ShardedTensor):
            raise TypeError(
                f"input {name!r} must be a tensor or a ShardedTensor, not {type(given).__name__}"
            )
        if given.shape != spec.layout.shape:
            raise ValueError(
                f"input {name!r} has shape {tuple(given.shape)}, but its spec has "
                f"{spec.layout.shape}: pass the whole tensor or a ShardedTensor, or trace again"
            )
        if given.dtype != spec.dtype:
            raise TypeError(
                f"input {name!r} has dtype {given.dtype}, but its spec has {spec.dtype}: "
                f"convert it, or trace with TensorSpec(..., dtype={given.dtype})"
            )
        if isinstance(given, ShardedTensor) and given._layout != spec.layout:
            raise ValueError(
                f"input {name!r} is placed as {list(given.placements)} on {given.mesh}, but its "
                f"spec says {list(spec.placements)} on {spec.layout.mesh}: reshard() it"
            )
    devices = {name: given.device for name, given in inputs.items()}
    if len(set(devices.values())) > 1:
        found = ", ".join(f"{name!r} on {device}" for name, device in devices.items())
        raise ValueError(f"the inputs must be on one device, but got {found}")
    return next(iter(devices.values()), torch.device("cpu"))
