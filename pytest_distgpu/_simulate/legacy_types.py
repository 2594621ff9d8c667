"""`torch.cuda.FloatTensor` and its like, which a CPU build of torch refuses to call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_KINDS = ("Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double")
_PREFIX = "torch.cuda."


def all_types() -> dict[str, type]:
    return {f"{kind}Tensor": _legacy_type(f"{kind}Tensor") for kind in _KINDS}


def _legacy_type(name: str) -> type:
    on_cpu, plain = getattr(torch, name), getattr(torch.cuda, name)

    class Legacy(type):
        def __call__(cls, *args: Any, device: Any = None) -> Any:
            return on_cpu(*args).cuda(device)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, plain)

    # `Tensor.type()` reads the name of a type that it is given.
    attributes = {"__module__": "torch.cuda", "dtype": on_cpu.dtype, "is_cuda": True}
    return Legacy(_PREFIX + name, (), attributes)


def setting_default(plain: Callable[[Any], None]) -> Callable[[Any], None]:
    """`torch.set_default_tensor_type`, for which a GPU's type sets the default device."""

    def set_default(kind: Any) -> None:
        name = kind if isinstance(kind, str) else kind.__name__
        on_gpu = name.startswith(_PREFIX)
        plain(name.replace(_PREFIX, "torch.") if on_gpu else kind)
        torch.set_default_device("cuda" if on_gpu else None)

    return set_default
