"""The user's line behind a collective, and the library function that it called."""

from __future__ import annotations

import sys
import threading
from types import FrameType

from .._core import torch_private
from .._core.environment import is_library
from .._core.stacks import is_harness
from .log_format import QUIET

_USER, _LIBRARY, _HARNESS = 1, 2, 3
_TYPED_IN = ("<string>", "<stdin>", "<ipython", "<python-input", "<doctest", "<dynamic-code>")
_STARTS_A_TEST = ("pytest_pyfunc_call", "call_fixture_func", "serve")
_owners: dict[str, int] = {}


def find(frame: FrameType | None) -> tuple[FrameType | None, list[FrameType]]:
    """The innermost frame of the user's, and the library frames inside it, innermost first."""
    inside: list[FrameType] = []
    while frame is not None:
        owner = _owners.get(frame.f_code.co_filename) or _classify(frame)
        if owner == _USER:
            return frame, inside
        if owner == _LIBRARY or frame.f_code.co_name == QUIET:
            inside.append(frame)
        elif inside and frame.f_code.co_name in _STARTS_A_TEST:
            return inside.pop(), inside  # the test itself is installed code
        frame = frame.f_back
    # On a GPU, backward() runs in a thread of autograd's, while its caller waits.
    main = threading.main_thread().ident or 0
    if threading.get_ident() != main:
        frame = sys._current_frames().get(main)
        if frame and torch_private.runs_backward(frame):
            while frame and (_owners.get(frame.f_code.co_filename) or _classify(frame)) != _USER:
                inside.append(frame)
                frame = frame.f_back
            return frame, inside
    return None, inside


def is_quiet(frame: FrameType | None) -> bool:
    """Whether the call comes from assert_replicated, and so is left out of recordings."""
    codes = (inner.f_code for inner in find(frame)[1])
    return any(code.co_name == QUIET and is_harness(code.co_filename) for code in codes)


def entry_point(inside: list[FrameType], op: str) -> str:
    """What the user called: "backward", "forward", "all_gather_object", a class, ..."""
    name = _outermost(inside)
    # A functional collective shares its name with the plain one, but its wait is out of our sight.
    if name in ("", op) and inside and torch_private.calls_operator(inside[0]):
        return f"functional {op}"
    return name


def _outermost(inside: list[FrameType]) -> str:
    for frame in reversed(inside):
        name = frame.f_code.co_name
        if torch_private.calls_module(frame):
            return "forward"
        if name == "__init__":
            return _class_name(frame)
        if name[0] not in "_<" and "wrap" not in name and name not in ("inner", "decorate_context"):
            return name
    return ""


def _class_name(frame: FrameType) -> str:
    # f_locals would keep the frame's tensors alive, so Python 3.10 gets the bare name.
    return str(getattr(frame.f_code, "co_qualname", "__init__").removesuffix(".__init__"))


def _classify(frame: FrameType) -> int:
    file = frame.f_code.co_filename
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    generated = file.startswith("<") and not file.startswith(_TYPED_IN)
    if is_harness(file):
        owner = _HARNESS
    elif generated or is_library(file) or package in ("torch", "fsdp_lite"):
        owner = _LIBRARY
    else:
        owner = _USER
    _owners[file] = owner
    return owner
