"""CUDA's fused attention: which kernel a call gets, and each kernel's signature.

Results have the shapes and strides that torch/_meta_registrations.py gives them, since compiled
code and DTensor count on those.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import native, unsupported
from .attention_math import Attention, window
from .halves import HALVES

MATH, FLASH, EFFICIENT, CUDNN = range(4)  # sdp::SDPBackend
_OFFSET_STEP = 4


def suits(
    backend: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    grouped: bool,
) -> bool:
    """Whether a kernel is on and takes a call, by native/transformers/cuda/sdp_utils.cpp."""
    if backend == MATH:
        return torch._C._get_math_sdp_enabled()
    tensors = query, key, value
    if any(each.is_nested or each.dim() != 4 or each.stride(-1) != 1 for each in tensors):
        return False
    if not (query.shape[2] and key.shape[2] and query.shape[0] == key.shape[0] == value.shape[0]):
        return False
    heads, key_heads, width, value_width = (
        query.shape[1],
        key.shape[1],
        key.shape[3],
        value.shape[3],
    )
    shares_heads = grouped and backend != EFFICIENT and heads % key_heads == 0
    if key_heads != value.shape[1] or not (heads == key_heads or shares_heads):
        return False
    is_square = not causal or query.shape[2] == key.shape[2]
    if backend == FLASH and torch._C._get_flash_sdp_enabled():
        return query.dtype in HALVES and mask is None and is_square and width == value_width <= 256
    if backend == EFFICIENT and torch._C._get_mem_efficient_sdp_enabled():
        alignment = 16 // query.element_size()
        is_aligned = width % alignment == 0 and value_width % alignment == 0
        return query.dtype in (*HALVES, torch.float32) and is_aligned
    if backend == CUDNN and torch._C._get_cudnn_sdp_enabled():
        fits = all(each % 8 == 0 and each <= 256 for each in (width, value_width))
        return query.dtype in HALVES and fits and (mask is None or not mask.requires_grad)
    return False


def can_use(backend: int) -> Callable[[Any, bool], bool]:
    """`torch.backends.cuda.can_use_flash_attention` and its like."""
    return lambda given, debug: (
        given.query.is_cuda
        and suits(
            backend,
            given.query,
            given.key,
            given.value,
            given.attn_mask,
            given.is_causal,
            given.enable_gqa,
        )
    )


@native.hook
def choose_attention(*call: Any) -> int:
    __tracebackhide__ = True
    for backend in torch._C._get_sdp_priority_order():
        if suits(backend, *call):
            return backend
    raise RuntimeError("No available kernel. Aborting execution.")


def choose(*args: Any, scale: float | None, enable_gqa: bool) -> int:
    """`_fused_sdp_choice`."""
    __tracebackhide__ = True
    query, key, value, mask, _dropout, causal = args
    return choose_attention(query, key, value, mask, causal, enable_gqa)


def _draw_seed(dropout: float) -> int:
    if not dropout:
        return 0
    generator = torch.cuda.default_generators[native.get_gpu()]
    generator.set_offset(generator.get_offset() + _OFFSET_STEP)
    return zlib.crc32(bytes(generator.get_state().tolist()))


def _like(model: Tensor, result: Tensor) -> Tensor:
    """`result` with the strides that `empty_like(model)` would have."""
    if result.stride() == model.stride() or result.shape != model.shape:
        return result
    return torch.empty_like(model).copy_(result)


def _heads_inside(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _flash_options(
    query: Tensor,
    key: Tensor,
    dropout: float,
    causal: bool,
    seed: int,
    scale: float | None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> Attention:
    """Flash attention aligns its causal mask at the bottom right."""
    sides = window_size_left, 0 if causal else window_size_right
    left, right = (None if side is None or side < 0 else side for side in sides)
    is_triangle = right == 0 and query.shape[2] == key.shape[2]
    if left is None and (right is None or is_triangle):
        return Attention(scale, is_triangle, None, dropout, seed)
    return Attention(scale, False, window(query, key, left, right), dropout, seed)


def _flash_state(seed: int, query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The random state, and two results that nothing uses."""
    state = torch.tensor([seed, 0], dtype=torch.uint64)
    return state, torch.zeros((), dtype=torch.uint64), query.new_empty(0)


def _flash(*args: Any, scale: float | None) -> tuple[Any, ...]:
    query, key, value, dropout, causal, _debug = args
    seed = _draw_seed(dropout)
    out, sums = _flash_options(query, key, dropout, causal, seed, scale).forward(query, key, value)
    lengths = query.shape[2], key.shape[2]
    return _like(query, out), sums.contiguous(), None, None, *lengths, *_flash_state(seed, query)


def _flash_backward(*args: Any, scale: float | None) -> tuple[Tensor, ...]:
    (grad, query, key, value, out, sums), (dropout, causal, state, _) = args[:6], args[-4:]
    options = _flash_options(query, key, dropout, causal, state.tolist()[0], scale)
    grads = options.backward(grad, query, key, value, out, sums)
    return tuple(map(_like, (query, key, value), grads))


def _efficient(*args: Any, scale: float | None) -> tuple[Tensor, ...]:
    query, key, value, bias, keeps_sums, dropout, causal = args
    seed = _draw_seed(dropout)
    out, sums = Attention(scale, causal, bias, dropout, seed).forward(query, key, value)
    padded = sums.new_zeros(*sums.shape[:2], -(-sums.shape[2] // 32) * 32 if keeps_sums else 0)
    if keeps_sums:
        padded[..., : sums.shape[2]] = sums
    return _heads_inside(out), padded, torch.tensor(seed), torch.tensor(0)


def _efficient_backward(*args: Any, scale: float | None) -> tuple[Tensor | None, ...]:
    grad, query, key, value, bias, out, sums, seed, _, dropout, wanted, causal = args
    options = Attention(scale, causal, bias, dropout, int(seed) if dropout else 0)
    grads = options.backward(grad, query, key, value, out, sums[..., : query.shape[2]])
    grad_bias = grads[3].to(bias.dtype) if bias is not None and wanted[3] else None
    return *map(_heads_inside, grads[:3]), grad_bias


def _cudnn(*args: Any, scale: float | None) -> tuple[Any, ...]:
    query, key, value, bias, _keeps_sums, dropout, causal, _debug = args
    seed = _draw_seed(dropout)
    out, sums = Attention(scale, causal, bias, dropout, seed).forward(query, key, value)
    rest = query.shape[2], key.shape[2], torch.tensor(seed), torch.tensor(0), None
    return _like(query, out), sums.contiguous()[..., None], None, None, *rest


def _cudnn_backward(*args: Any, scale: float | None) -> tuple[Tensor, ...]:
    (grad, query, key, value, out, sums, seed, _, bias), (dropout, causal) = args[:9], args[-2:]
    options = Attention(scale, causal, bias, dropout, int(seed) if dropout else 0)
    grads = options.backward(grad, query, key, value, out, sums.reshape(query.shape[:3]))
    return tuple(map(_like, (query, key, value), grads))


def _sequences(starts: Tensor | None, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Views of each sequence of packed tensors, or of a whole batch, with heads before tokens."""
    if starts is None:
        yield [tensor.transpose(1, 2) for tensor in tensors]
        return
    for start, end in itertools.pairwise(starts.tolist()):
        yield [tensor[None, start:end].transpose(1, 2) for tensor in tensors]


def _varlen(*args: Any, scale: float | None, **options: Any) -> tuple[Tensor, ...]:
    """`_flash_attention_forward`, whose tensors have tokens before heads."""
    __tracebackhide__ = True
    query, key, value, query_starts, key_starts, _, _, dropout, causal, _debug = args
    for name in ("seqused_k", "alibi_slopes", "block_table"):
        if options.get(name) is not None:
            unsupported.skip(f"flash attention with {name}")
    if query.dtype not in HALVES:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    sides = options["window_size_left"], options["window_size_right"]
    seed, out = _draw_seed(dropout), torch.zeros_like(query)
    sums = torch.zeros(query.shape[:-1], dtype=torch.float32)
    parts = zip(
        _sequences(query_starts, query, out, sums), _sequences(key_starts, key, value), strict=True
    )
    for index, ((queries, own_out, own_sums), (keys, values)) in enumerate(parts):
        attention = _flash_options(queries, keys, dropout, causal, seed + index, scale, *sides)
        for target, result in zip(
            (own_out, own_sums), attention.forward(queries, keys, values), strict=True
        ):
            target.copy_(result)
    return out, sums.mT.contiguous(), *_flash_state(seed, query)


def _varlen_backward(*args: Any, scale: float | None, **sides: int | None) -> tuple[Tensor, ...]:
    grad, query, key, value, out, sums, query_starts, key_starts = args[:8]
    dropout, causal, state, _ = args[-4:]
    grads = tuple(map(torch.zeros_like, (query, key, value)))
    by_query = _sequences(query_starts, grads[0], grad, query, out, sums.mT)
    by_key = _sequences(key_starts, *grads[1:], key, value)
    for index, (of_query, of_key) in enumerate(zip(by_query, by_key, strict=True)):
        (own_grad, queries, own_out, own_sums), (keys, values) = of_query[1:], of_key[2:]
        seed = state.tolist()[0] + index
        attention = _flash_options(queries, keys, dropout, causal, seed, scale, **sides)
        results = attention.backward(own_grad, queries, keys, values, own_out, own_sums)
        for target, result in zip((of_query[0], *of_key[:2]), results, strict=False):
            target.copy_(result)
    return grads


KERNELS: dict[str, Callable[..., Any]] = {
    "aten::_scaled_dot_product_flash_attention": _flash,
    "aten::_scaled_dot_product_flash_attention_backward": _flash_backward,
    "aten::_scaled_dot_product_efficient_attention": _efficient,
    "aten::_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "aten::_scaled_dot_product_cudnn_attention": _cudnn,
    "aten::_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "aten::_flash_attention_forward": _varlen,
    "aten::_flash_attention_backward": _varlen_backward,
}
