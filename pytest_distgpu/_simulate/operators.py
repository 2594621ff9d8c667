"""Plans how the device runs each operator.

The device asks once for each kind of call, and keeps the answer. So a plan may depend only on what
`plan_of()` in csrc/kernels.h tells apart: the dtype, device and layout of each tensor, whether it
is a scalar or empty, which arguments are None, the flags, the arguments that are a dtype or a small
`int`, and the deterministic mode.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import torch

from . import cuda_errors, kernels, native, unsupported
from .calls import OperatorCall, operator_named

_aten = torch.ops.aten
_CPU_KEYS = ("CPU", "SparseCPU", "SparseCsrCPU", "NestedTensorCPU")
_COMPOSITE_KEYS = (
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeImplicitAutograd",
)
# Their kernels serve any device, since they touch no memory, or only through other operators.
_FOR_ANY_DEVICE = {
    *("is_set_to", "is_same_size", "_nnz", "sparse_dim", "dense_dim", "_dimI", "_dimV"),
    *("is_coalesced", "_coalesced_", "_nested_tensor_size", "_nested_tensor_strides"),
    *("_nested_tensor_storage_offsets", "copy_", "copy_sparse_to_sparse_", "_to_copy"),
    *("empty_like", "native_dropout", "is_pinned", "_pin_memory"),
}
# Composites that on a GPU would be put together from operators that only cuDNN or cuBLAS has.
RUN_WHOLE = (
    _aten.convolution.default,
    _aten.convolution_backward.default,
    _aten._grouped_mm.default,
    _aten._lazy_clone.default,  # it shares memory only on the CPU
)


class Plan(enum.IntFlag):
    """With no flag, the CPU's kernel runs on aliases of the GPU's tensors."""

    DIRECT = 1  # the CPU's kernel is given the GPU's tensors themselves
    INTERCEPTED = 2  # `intercept` is asked first, with the GPU's tensors
    SUBSTITUTED = 4  # `substitute` stands for the CPU's kernel
    SYNCS = 8  # the host waits for the stream
    DRAWS = 16  # the operator takes a generator
    TRACKS = 32  # it writes batch norm's running statistics, though its schema does not say so


@native.hook
def plan(name: str, *values: Any) -> int:
    """Raises what CUDA would raise, skips what cannot run, and else returns the flags."""
    __tracebackhide__ = True
    call = OperatorCall(name, values)
    if name in kernels.ON_GPU:
        return Plan.INTERCEPTED.value
    if not _has_memory_to_touch(call.operator):
        return Plan.DIRECT.value
    flags = Plan(0)
    if cuda_errors.check(call):
        flags |= Plan.INTERCEPTED
    if _substitute_for(call):
        flags |= Plan.SUBSTITUTED
    elif _is_quantized(call):
        unsupported.skip(f"the quantized kernel {name}")
    elif not _has_kernel(name, _CPU_KEYS) and call.operator not in RUN_WHOLE:
        if not _has_kernel(name, _COMPOSITE_KEYS):
            unsupported.skip(f"the CUDA-only kernel {name}")
        return (flags | Plan.DIRECT).value
    cuda_errors.check_devices(call)
    if syncs(call):
        flags |= Plan.SYNCS
    if "generator" in call.arguments:
        flags |= Plan.DRAWS
    if "momentum" in call.arguments and call.arguments.get("training", True):
        flags |= Plan.TRACKS
    return flags.value


@native.hook
def intercept(name: str, *values: Any) -> tuple[Any, ...] | None:
    __tracebackhide__ = True
    call = OperatorCall(name, values)
    if name in kernels.ON_GPU:
        return call.run(kernels.ON_GPU[name])
    cuda_errors.check(call)
    return None


@native.hook
def substitute(name: str, *values: Any) -> tuple[Any, ...]:
    __tracebackhide__ = True
    call = OperatorCall(name, values)
    return call.run(_substitute_for(call))


@native.hook
def touches_memory(name: str) -> bool:
    """Whether a CPU operator reads its tensors itself, and not through other operators."""
    if name == "aten::copy_":
        return True
    return _has_kernel(name, ("CPU",)) and _has_memory_to_touch(operator_named(name))


@native.hook
def needs_driver(name: str) -> bool:
    """Whether the CUDA kernel of an operator outside ATen is compiled code that would launch."""
    namespace, _, rest = name.partition("::")
    in_python = f"{namespace}/{rest}/CUDA" in torch.library._impls
    return namespace != "c10d" and not in_python


def _has_kernel(name: str, keys: tuple[str, ...]) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


def _has_memory_to_touch(operator: Any) -> bool:
    name = operator._schema.name.removeprefix("aten::")
    changes_layout = torch.Tag.inplace_view in operator.tags
    return not (operator.is_view or changes_layout or name in _FOR_ANY_DEVICE)


def _is_quantized(call: OperatorCall) -> bool:
    makes_one = call.namespace == "aten" and call.name.startswith(("quantize_", "_empty_affine_"))
    return makes_one or any(tensor.is_quantized for _, tensor in call.tensors())


def _substitute_for(call: OperatorCall) -> Callable[..., Any] | None:
    """Our own kernel, or else torch's decomposition of an operator that only CUDA has."""
    if own := kernels.on_host(call):
        return own
    is_random = torch.Tag.nondeterministic_seeded in call.operator.tags
    if is_random or _has_kernel(call.operator.name(), _CPU_KEYS + _COMPOSITE_KEYS):
        return None
    return torch._decomp.decomposition_table.get(call.operator)


def syncs(call: OperatorCall) -> bool:
    """Whether the host has to wait, for a value or for the size of a result."""
    if call.name in cuda_errors.INDEXING:
        # For the count of a mask, and for the copy of an index from the CPU.
        indices = [index for index in call["indices"] if index is not None]
        is_mask = [index.dtype in (torch.bool, torch.uint8) for index in indices]
        values: Any = call.arguments.get("values")
        # canDispatchToMaskedFill() in ATen/native/TensorAdvancedIndexingUtils.h
        fills = is_mask == [True] and values is not None and values.is_cpu
        return any(index.is_cpu for index in indices) or (any(is_mask) and not fills)
    if call.arguments.get("output_size") is not None or call.name == "_ctc_loss":
        return False
    tags = call.operator.tags
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
