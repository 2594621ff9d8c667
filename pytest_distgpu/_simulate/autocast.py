"""`autocast("cuda")`, by CUDA's rules: the CPU's own keep other operators in float32.

torch's kernels for these rules pass over CPU tensors, so ours take their place. Which operator
follows which rule is read from one of torch's headers.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import memory, unsupported
from .gpus import CPU

_KEY = torch._C.DispatchKey.AutocastCUDA
# A wheel has its headers inside the package, and conda at the top of the environment.
_HEADERS = [
    Path(torch.__file__).parent / top / "include/ATen/autocast_mode.h"
    for top in (".", "../../../..")
]
_RULES = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")


def on_enabling(plain: Callable[..., None], register: Callable[[], None]) -> Callable[..., None]:
    """`torch.set_autocast_enabled`. The kernels are registered on first use."""

    def set_autocast_enabled(*args: Any, **kwargs: Any) -> None:
        plain(*args, **kwargs)
        enabled = torch.is_autocast_enabled("cuda")
        if enabled:
            register()
        # Real GPU tensors carry this key themselves.
        torch._C._dispatch_tls_set_dispatch_key_included(_KEY, enabled)

    return set_autocast_enabled


def kernels() -> Iterator[tuple[str, Callable[..., Any]]]:
    found = [header for header in _HEADERS if header.exists()]
    if not found:
        unsupported.skip("autocast with a torch that is installed without its headers")
    text = found[0].read_text("utf-8").replace("\\\n", "")
    for rule in _RULES:
        listed = re.findall(rf"#define AT_FORALL_{rule}\(_\)(.*)", text)[0]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            yield operator.name(), functools.partial(_cast_and_run, operator, rule)


def _is_cast(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        and memory.place(value) != CPU
    )


def _cast_and_run(operator: Any, rule: str, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    with (
        torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)),
        torch._C.DisableTorchFunction(),
    ):
        dtype = torch.get_autocast_dtype("cuda")
        if rule == "FP32_SET_OPT_DTYPE":
            names = [argument.name for argument in operator._schema.arguments]
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            if _is_cast(args[0]) and given.get("dtype") is None:
                args, kwargs = args[: names.index("dtype")], {**kwargs, "dtype": torch.float32}
            return operator(*args, **kwargs)
        wide = any(_is_cast(each) and each.dtype == torch.float32 for each in tree_leaves(args))
        if rule == "FP32" or (rule == "PROMOTE" and wide):
            dtype = torch.float32
        args, kwargs = tree_map_only(_is_cast, lambda tensor: tensor.to(dtype), (args, kwargs))
        return operator(*args, **kwargs)
