"""Makes GPU kernels exact and repeatable for a while.

TF32 keeps 10 bits of a float32, which is far outside the tolerance. A kernel that adds in a varying
order gives two copies of a parameter different gradients.
"""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Iterator

import torch
import torch.utils.deterministic

# torch 2.9 added a setting for each of these. The older switches write to them too.
_PRECISIONS = ("cuda.matmul", "mkldnn.matmul", "cudnn.conv", "cudnn.rnn")


@contextlib.contextmanager
def exact_kernels() -> Iterator[None]:
    """Turns TF32 and nondeterministic kernels off, and restores every setting afterwards."""
    with contextlib.ExitStack() as undo:

        def change(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        _disable_tf32(undo)
        change(torch.backends.cudnn, "benchmark", False)
        change(torch.backends.cudnn, "deterministic", True)
        if not torch.are_deterministic_algorithms_enabled():
            # A sound program must still run: with an op that has no deterministic kernel, with
            # warnings as errors, and with padding from torch.empty.
            undo.callback(torch.set_deterministic_debug_mode, "default")
            torch.set_deterministic_debug_mode("warn")
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "(?s).*use_deterministic_algorithms")
            change(torch.utils.deterministic, "fill_uninitialized_memory", False)
        yield


def _disable_tf32(undo: contextlib.ExitStack) -> None:
    """Sets both of torch's interfaces, since it raises wherever it finds that they disagree."""
    has_settings = hasattr(torch.backends, "fp32_precision")
    settings = operator.attrgetter(*_PRECISIONS)(torch.backends) if has_settings else ()
    for setting in settings:
        undo.callback(setattr, setting, "fp32_precision", setting.fp32_precision)

    # An older switch cannot be read once a newer setting contradicts it. It then has its default.
    matmul, cudnn = "highest", True
    with contextlib.suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        cudnn = torch.backends.cudnn.allow_tf32
    undo.callback(torch.set_float32_matmul_precision, matmul)
    undo.callback(setattr, torch.backends.cudnn, "allow_tf32", cudnn)

    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    for setting in settings:
        setting.fp32_precision = "ieee"
