"""The errors that CUDA's kernels raise and the CPU's do not.

Each row of `REFUSALS` names its source, most under aten/src/ATen/native/ in torch. The programs in
tests/pytest_distgpu/simulate/suites/sound/test_cuda_errors.py meet each row, on real GPUs too.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from . import declarations
from .calls import OperatorCall, is_written
from .kernels.halves import HALVES

_MAY_BE_ON_CPU = {
    *("lengths", "batch_sizes", "input_lengths", "target_lengths", "scalars"),
    "cpu_nested_shape_example",
}
INDEXING = ("index", "_index_put_impl_")
_TYPE_NAMES = {
    **{torch.uint8: "Byte", torch.int8: "Char", torch.int16: "Short", torch.int32: "Int"},
    **{torch.int64: "Long", torch.bool: "Bool", torch.float16: "Half", torch.float32: "Float"},
    **{torch.bfloat16: "BFloat16", torch.float64: "Double"},
}
_INTEGERS = tuple(dtype for dtype in _TYPE_NAMES if not dtype.is_floating_point)
# For each operator, the name of CUDA's kernel in torch's error, and dtypes that only the CPU takes.
_LACKING: dict[str, tuple[str, Collection[torch.dtype]]] = {
    **dict.fromkeys(("mm", "addmm", "addbmm"), ("addmm_cuda", _INTEGERS)),
    **dict.fromkeys(("bmm", "baddbmm"), ("baddbmm_cuda", _INTEGERS)),
    "addmv": ("addmv_impl_cuda", _INTEGERS),
    "dot": ("dot", _INTEGERS),
    "vdot": ("dot", _INTEGERS),
    "convolution": ("slow_conv2d_cuda", _INTEGERS),
    "avg_pool2d": ("avg_pool2d_out_cuda_frame", _INTEGERS),
    "avg_pool3d": ("avg_pool3d_cuda", _INTEGERS),
    "max_pool2d_with_indices": ("max_pool2d_with_indices_out_cuda_frame", _INTEGERS),
    "max_pool3d_with_indices": ("max_pool3d_with_indices_out_frame", _INTEGERS),
    "upsample_bicubic2d": ("upsample_bicubic2d_out_frame", _INTEGERS),
    "_upsample_bilinear2d_aa": ("upsample_bilinear2d_out_frame", _INTEGERS),
    "_upsample_bicubic2d_aa": ("upsample_bilinear2d_out_frame", _INTEGERS),
    "native_dropout_backward": ("masked_scale", _INTEGERS),
    "angle": ("angle_cuda", HALVES),
    "histc": ("histc", (*HALVES, torch.bool)),
    "igamma": ("igamma_cuda", HALVES),
    "igammac": ("igammac_cuda", HALVES),
}
_NONDETERMINISTIC = {
    "_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d_backward_cuda",
    "_adaptive_avg_pool3d_backward": "adaptive_avg_pool3d_backward_cuda",
    "adaptive_max_pool2d_backward": "adaptive_max_pool2d_backward_cuda",
    "avg_pool3d_backward": "avg_pool3d_backward_cuda",
    "fractional_max_pool2d_backward": "fractional_max_pool2d_backward_cuda",
    "fractional_max_pool3d_backward": "fractional_max_pool3d_backward_cuda",
    "upsample_linear1d_backward": "upsample_linear1d_backward_out_cuda",
    "upsample_bilinear2d_backward": "upsample_bilinear2d_backward_out_cuda",
    "upsample_bicubic2d_backward": "upsample_bicubic2d_backward_out_cuda",
    "upsample_trilinear3d_backward": "upsample_trilinear3d_backward_out_cuda",
    "grid_sampler_2d_backward": "grid_sampler_2d_backward_cuda",
    "grid_sampler_3d_backward": "grid_sampler_3d_backward_cuda",
    "_ctc_loss_backward": "ctc_loss_backward_gpu",
    "_upsample_bilinear2d_aa_backward": "upsample_bilinear2d_aa_backward_out_cuda",
    "_upsample_bicubic2d_aa_backward": "upsample_bicubic2d_aa_backward_out_cuda",
    "reflection_pad1d_backward": "reflection_pad1d_backward_out_cuda",
    "reflection_pad3d_backward": "reflection_pad3d_backward_out_cuda",
    "nll_loss2d_forward": "nll_loss2d_forward_out_cuda_template",
    "_embedding_bag_backward": "embedding_bag_backward_cuda_max",
    "histc": "_histc_cuda with floating point input",
    "bincount": "_bincount_cuda",
    "median": "median CUDA with indices output",
}
_BAG_MAX = 2  # embedding_bag's mode="max"
# Some of those are refused only with certain arguments.
_NONDETERMINISTIC_IF: dict[str, Callable[[OperatorCall], bool]] = {
    "nll_loss2d_forward": lambda call: call["reduction"] != 0,  # 0 is "none"
    "_embedding_bag_backward": lambda call: call["mode"] == _BAG_MAX,
    "histc": lambda call: call.first.is_floating_point(),
    "bincount": lambda call: call["weights"] is not None,
    "median": lambda call: "dim" in call.arguments,
}


@dataclass(frozen=True)
class Refusal:
    """`find` returns the error of a call, if it has one. With no `operators`, it judges all."""

    operators: Collection[str]
    find: Callable[[OperatorCall], Exception | None]
    source: str
    on_every_call: bool = False  # it depends on more than a plan may


def _not_implemented(kernel: str, dtype: torch.dtype) -> Exception:
    return NotImplementedError(f"\"{kernel}\" not implemented for '{_TYPE_NAMES[dtype]}'")


def _lacking_dtype(call: OperatorCall) -> Exception | None:
    kernel, dtypes = _LACKING[call.name.rstrip("_")]
    tensors = [tensor for argument, tensor in call.tensors() if not argument.is_out]
    if not all(tensor.layout == torch.strided and tensor.numel() for tensor in tensors):
        return None
    if any(tensor.dtype not in dtypes for tensor in tensors):
        return None
    dtype = torch.promote_types(tensors[0].dtype, tensors[-1].dtype)  # the two halves give float32
    return _not_implemented(kernel, dtype) if dtype in dtypes else None


def _resizing_integers(call: OperatorCall) -> Exception | None:
    """To the same size, CUDA only copies."""
    image = call.first
    if image.dtype not in _INTEGERS or list(image.shape[2:]) == call["output_size"]:
        return None
    return _not_implemented("upsample_bilinear2d_out_frame", image.dtype)


def _reduction_of_booleans(call: OperatorCall) -> Exception | None:
    if call.first.dtype != torch.bool or call["reduce"] == "sum" or not call["index"].numel():
        return None
    return _not_implemented("cuda_scatter_gather_base_kernel_func", torch.bool)


def _maximum_of_bfloat16_bags(call: OperatorCall) -> Exception | None:
    if call.first.dtype != torch.bfloat16 or call["mode"] != _BAG_MAX:
        return None
    return _not_implemented("embedding_bag_backward_cuda_max", torch.bfloat16)


def _norm_of_mixed_dtypes(call: OperatorCall) -> Exception | None:
    expected = call["input"].dtype
    for tensor in call["weight"], call["bias"]:
        if tensor is not None and tensor.dtype != expected and call["input"].numel():
            names = _TYPE_NAMES.get(expected, expected), _TYPE_NAMES.get(tensor.dtype, tensor.dtype)
            return RuntimeError("expected scalar type {} but found {}".format(*names))
    return None


def _unscaling_bfloat16(call: OperatorCall) -> Exception | None:
    if any(gradient.dtype == torch.bfloat16 for gradient in call["self"]):
        return _not_implemented("_amp_foreach_non_finite_check_and_unscale_cuda", torch.bfloat16)
    return None


def _nondeterministic(call: OperatorCall) -> Exception | None:
    if not torch.are_deterministic_algorithms_enabled():
        return None
    if call.name in _NONDETERMINISTIC_IF and not _NONDETERMINISTIC_IF[call.name](call):
        return None
    text = (
        f"{_NONDETERMINISTIC[call.name]} does not have a deterministic implementation, but you set "
        "'torch.use_deterministic_algorithms(True)'."
    )
    return (
        UserWarning(text)
        if torch.is_deterministic_algorithms_warn_only_enabled()
        else RuntimeError(text)
    )


def _long_message(call: OperatorCall) -> Exception | None:
    if len(str(call.arguments.get("assert_msg", "")).encode()) < 255:
        return None
    return RuntimeError("Message length must be smaller than 255")


def _only_for_the_cpu(call: OperatorCall) -> Exception | None:
    if not declarations.is_only_for_the_cpu(call.operator.name()):
        return None
    return NotImplementedError(
        f"Could not run '{call.operator.name()}' with arguments from the 'CUDA' backend. torch has "
        "this operator only for the CPU."
    )


_DTYPES_IF_CUDA = "dtypesIfCUDA in torch/testing/_internal/common_methods_invocations.py"
REFUSALS = (
    Refusal(_LACKING, _lacking_dtype, _DTYPES_IF_CUDA),
    Refusal(
        ("upsample_bilinear2d",),
        _resizing_integers,
        "cuda/UpSampleBilinear2d.cu",
        on_every_call=True,
    ),
    Refusal(("scatter_reduce",), _reduction_of_booleans, _DTYPES_IF_CUDA, on_every_call=True),
    Refusal(
        ("_embedding_bag_backward",),
        _maximum_of_bfloat16_bags,
        "cuda/EmbeddingBag.cu",
        on_every_call=True,
    ),
    Refusal(
        ("native_layer_norm", "native_group_norm"),
        _norm_of_mixed_dtypes,
        "cuda/layer_norm_kernel.cu, cuda/group_norm_kernel.cu",
    ),
    Refusal(
        ("_amp_foreach_non_finite_check_and_unscale",), _unscaling_bfloat16, "cuda/AmpKernels.cu"
    ),
    Refusal(_NONDETERMINISTIC, _nondeterministic, "alertNotDeterministic() in cuda/"),
    Refusal(("_assert_async",), _long_message, "cuda/TensorCompare.cu", on_every_call=True),
    Refusal((), _only_for_the_cpu, "native_functions.yaml"),
)


def check(call: OperatorCall) -> bool:
    """Raises what CUDA would raise. Returns whether each such call must be checked anew."""
    __tracebackhide__ = True
    again = False
    for row in REFUSALS:
        if row.operators and call.name.rstrip("_") not in row.operators:
            continue
        error = row.find(call)
        again |= row.on_every_call or isinstance(error, Warning)
        if isinstance(error, Warning):
            warnings.warn(error, stacklevel=4)
        elif error:
            raise error
    return again


def check_devices(call: OperatorCall) -> None:
    """Raises if the tensors are on several devices, as ATen/core/adaption.cpp does.

    A kernel that checks for itself may take some from the CPU, as TensorIterator takes a tensor
    with no dimensions for a number.
    """
    __tracebackhide__ = True
    first = None
    for argument, tensor in call.tensors():
        is_index = call.name in INDEXING and argument.name == "indices"
        if tensor.is_cpu and (is_index or _may_be_on_cpu(call, argument, tensor)):
            continue
        first = first or tensor.device
        if tensor.device == first:
            continue
        if is_index:
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor "
                f"({first})"
            )
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{first} and {tensor.device}! (when checking argument {argument.name} of {call.name})"
        )


def _may_be_on_cpu(call: OperatorCall, argument: torch.Argument, tensor: torch.Tensor) -> bool:
    is_checked = argument.is_out or not argument.kwarg_only
    if is_checked and declarations.wants_one_device(call.operator.name()):
        return False
    is_number = tensor.dim() == 0 and call[argument.name] is tensor and not is_written(argument)
    return is_number or argument.name in _MAY_BE_ON_CPU


def recurrent_layer(operator: Any) -> Callable[..., Any]:
    """`lstm`, `gru` and their like, whose backward cuDNN refuses after a pass in eval mode.

    The source is _cudnn_rnn_backward_input() in cudnn/RNN.cpp.
    """
    train_at = [argument.name for argument in operator._schema.arguments].index("train")

    def refuse(gradient: torch.Tensor) -> None:
        __tracebackhide__ = True
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    def run(*args: Any) -> Any:
        __tracebackhide__ = True
        results = operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)
        by_cudnn = torch.backends.cudnn.enabled and args[0].dtype != torch.bfloat16
        if by_cudnn and not args[train_at]:
            for result in results:
                if result.requires_grad:
                    result.register_hook(torch.utils.hooks.unserializable_hook(refuse))
        return results

    return run
