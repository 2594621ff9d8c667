"""`torch.compile` on simulated GPUs. Dynamo and AOTAutograd trace, and their graphs run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._core import notices
from . import declarations, gpus, unsupported


def without_code_generation(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor's `compile_fx`, which every route to it calls. It would make Triton kernels."""

    @functools.wraps(plain)
    def compile_fx(graph: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if not _uses_a_gpu(graph, inputs):
            return plain(graph, inputs, *args, **kwargs)
        from torch._dynamo.backends.debugging import aot_eager

        notices.add(
            "torch.compile traced with Dynamo and AOTAutograd, and ran its graphs without "
            "Inductor's code generation"
        )
        return aot_eager(graph, list(inputs), _with_numbers_on_the_gpu, _with_numbers_on_the_gpu)

    return compile_fx


def _with_numbers_on_the_gpu(module: Any, inputs: list[torch.Tensor]) -> Callable[..., Any]:
    """Runs a graph, with a copy on the GPU of each CPU number that an operator would refuse.

    Dynamo makes such a tensor of a NumPy scalar, and Inductor passes it to its kernels by value:
    is_unspec_arg() in torch/_inductor/graph.py.
    """
    from torch._dynamo.backends.debugging import boxed_nop

    for node in list(module.graph.nodes):
        result, is_operator = node.meta.get("val"), isinstance(node.target, torch._ops.OpOverload)
        if not (is_operator and isinstance(result, torch.Tensor) and result.is_cuda):
            continue
        for source in node.all_input_nodes:
            value = source.meta.get("val")
            is_number = isinstance(value, torch.Tensor) and value.is_cpu and value.dim() == 0
            if is_number and declarations.wants_one_device(node.target.name()):
                options = {"device": result.device, "non_blocking": True}
                with module.graph.inserting_before(node):
                    moved = module.graph.call_method("to", (source,), options)
                node.replace_input_with(source, moved)
    return boxed_nop(module, inputs)


def only_for_the_cpu(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor's `compile_fx_aot`, whose result is the generated code itself."""

    @functools.wraps(plain)
    def compile_fx_aot(graph: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if _uses_a_gpu(graph, inputs):
            unsupported.skip("AOTInductor, which compiles CUDA code")
        return plain(graph, inputs, *args, **kwargs)

    return compile_fx_aot


def with_gpu_properties(constant_types: set[type]) -> set[type]:
    """The types that Dynamo takes as constants. If it was imported first, it has torch's class."""
    constant_types.add(gpus.Properties)
    return constant_types


def _uses_a_gpu(graph: Any, inputs: Sequence[Any]) -> bool:
    traced = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    values = tree_leaves([*inputs, *traced])
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)
