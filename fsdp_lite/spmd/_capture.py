"""Trace forward and backward with `make_fx`.

torch's private tracing modules are used only here and in `_guard`.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from ._decompose import DECOMPOSITIONS
from ._from_fx import Returned, build_graph
from ._graph import Graph, instances
from ._guard import guarded, mutates
from ._spec import TensorSpec


def capture(fn: Callable[..., Any], specs: Mapping[str, TensorSpec]) -> Graph:
    # With no shape environment, reading a tensor's values raises at the line that does it.
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    returned = Returned()

    def traced(function: Callable[..., Any], *, grad: bool) -> torch.fx.GraphModule:
        with mode:
            inputs = [
                torch.empty(s.shape, dtype=s.dtype, requires_grad=grad and s.requires_grad)
                for s in specs.values()
            ]
        return make_fx(function, DECOMPOSITIONS, "fake", _allow_non_fake_inputs=True)(*inputs)

    def joint(*inputs: Tensor) -> list[Tensor]:
        named = dict(zip(specs, inputs, strict=True))
        with guarded(named):
            return _forward_and_backward(fn, named, returned)

    try:
        with _tracing_settings():
            module = _with_fused_attention(lambda: traced(joint, grad=True))
            if any(mutates(node.target) for node in module.graph.nodes):
                module = traced(torch.func.functionalize(module), grad=False)
    except DataDependentOutputException as error:
        raise ValueError(
            f"trace cannot follow data-dependent control flow: the function reads a tensor's "
            f"value ({error.func}){_user_line(error)}. Use torch.where, or branch outside it"
        ) from error
    except DynamicOutputShapeException as error:
        raise ValueError(
            f"trace cannot follow a data-dependent shape: that of {error.func} depends on a "
            f"tensor's values{_user_line(error)}. Mask with torch.where instead"
        ) from error
    return build_graph(module, specs, returned)


@contextlib.contextmanager
def _tracing_settings() -> Iterator[None]:
    state, mkldnn = torch.get_rng_state(), torch._C._get_mkldnn_enabled()
    # Fused RNN kernels belong to one device; their math runs anywhere and has rules.
    torch._C._set_mkldnn_enabled(False)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch._C._set_mkldnn_enabled(mkldnn)
        torch.set_rng_state(state)


def _with_fused_attention(trace: Callable[[], torch.fx.GraphModule]) -> torch.fx.GraphModule:
    """Trace with attention as one op where torch can, and as its math if the function needs that.

    The fused op has no second derivative, and some views do not fit the strides of its result.
    """
    fused = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
    with contextlib.suppress(RuntimeError), fused:
        return trace()
    with sdpa_kernel(SDPBackend.MATH):
        return trace()


def _forward_and_backward(
    fn: Callable[..., Any], inputs: dict[str, Tensor], returned: Returned
) -> list[Tensor]:
    """The results, then each tensor that has a gradient followed by that gradient."""
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    with _Recorder() as recorder:
        result = fn(**inputs)
    results = returned.read(result)
    if not leaves:
        return results
    losses = list({id(tensor): tensor for tensor in results if tensor.requires_grad}.values())
    if not losses:
        raise ValueError(
            "no result of the function depends on an input with requires_grad=True: "
            "return one that does, or leave out requires_grad"
        )
    if len(losses) > 1:
        raise ValueError(
            f"the function returns {len(losses)} tensors that require gradients, so it is "
            "unclear which is the loss: detach() the others, or add them up"
        )
    # Autograd refuses to look at some views whose base has changed since.
    inner = [
        t for t in recorder.made.values() if t.requires_grad and not (t._is_view() and t._version)
    ]
    seed = torch.ones(losses[0].shape, dtype=losses[0].dtype)
    grads = torch.autograd.grad(losses, leaves + inner, seed, allow_unused=True)
    for index, (tensor, grad) in enumerate(zip(leaves + inner, grads, strict=True)):
        if grad is None and index < len(leaves):
            grad = torch.zeros(tensor.shape, dtype=tensor.dtype)
        if grad is not None:
            if grad.layout != torch.strided:
                raise ValueError("trace does not support sparse gradients: pass sparse=False")
            results += [tensor, grad]
    return results


class _Recorder(TorchDispatchMode):
    """Collects the forward's tensors, so that autograd can be asked for their gradients."""

    supports_higher_order_operators = True  # the guard refuses them

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.made: dict[int, Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.made.update((id(tensor), tensor) for tensor in instances(Tensor, result))
        return result


def _user_line(error: BaseException) -> str:
    libraries = (Path(torch.__file__).parent, Path(__file__).parent)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        generated = frame.filename.startswith("<") and frame.name == "wrapped"
        in_mode = frame.name in ("__torch_function__", "__torch_dispatch__")
        if not (generated or in_mode or any(map(Path(frame.filename).is_relative_to, libraries))):
            return f" at {frame.filename}:{frame.lineno}"
    return ""
