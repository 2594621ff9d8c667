"""The user's lines behind a collective, and the library function that they called."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .._core import torch_private
from .._core.environment import is_library
from .._core.stacks import as_rank, is_harness
from . import c10d_private
from .log_format import QUIET, Line, Place

_USER, _LIBRARY, _HARNESS = 1, 2, 3
_TYPED_IN = ("<string>", "<stdin>", "<ipython", "<python-input", "<doctest", "<dynamic-code>")
_CALLERS = 16  # of the user's frames that are kept
# Our own wrappers and tools call these, in the middle of a test's stack.
_PASSED_THROUGH = ("torch.distributed.", "torch.nn.", "torch._", "torch.autograd", "fsdp_lite")
_RANK_ENTRY = as_rank.__code__
_owners: dict[str, int] = {}
_between: set[CodeType] = set()  # functions of ours that can stand between two frames of a test


class Site(NamedTuple):
    """Where a call comes from. It holds frames, and so must not be kept."""

    places: tuple[Place, ...]  # of the user's frames, innermost first
    inside: list[FrameType]  # the library frames inside the first of those, innermost first
    background: bool  # the thread is neither the test's nor autograd's
    handling: str  # the exception in flight
    module: str  # that of the first of `places`

    @property
    def place(self) -> Place:
        return self.places[0] if self.places else ("", 0)


def pass_through(function: Callable[..., object]) -> None:
    """Has a stack go on past a function of ours, where it would end at the harness."""
    _between.add(function.__code__)


def key(frame: FrameType | None) -> tuple[Any, ...]:
    """Equal for calls from the same site, and quicker to find than the site."""
    found: list[Any] = [threading.get_ident()]
    inside, caller = [], frame
    while frame is not None:
        code = frame.f_code
        owner = _owners.get(code.co_filename) or _classify(frame)
        if owner == _USER:
            found += code.co_filename, code.co_firstlineno, frame.f_lasti
        elif len(found) == 1:
            inside.append(code.co_name)
        elif owner == _HARNESS and code not in _between:
            break
        frame = frame.f_back
    if len(found) == 1 or sys.exc_info()[1] is not None:
        site = locate(caller)
        found += site.places, site.background, site.handling
    return *inside, *found


def locate(frame: FrameType | None) -> Site:
    """The site of the call that `frame` makes."""
    frame, inside = find(frame)
    module = c10d_private.module_of(frame) if frame else ""
    places: list[Place] = []
    while frame is not None and len(places) < _CALLERS:
        file = frame.f_code.co_filename
        owner = _owners.get(file) or _classify(frame)
        if owner == _USER or not places:
            places.append((file, frame.f_lineno or 0))
        elif owner == _HARNESS and frame.f_code not in _between:
            break
        frame = frame.f_back
    error = sys.exc_info()[1]
    background = threading.get_ident() != threading.main_thread().ident and not _backward_caller()
    return Site(tuple(places), inside, background, "" if error is None else brief(error), module)


def library_lines(inside: list[FrameType]) -> tuple[Line, ...]:
    """Those of library frames, outermost first, less torch's that call modules and operators."""
    return tuple(
        Line(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        for frame in reversed(inside)
        if not torch_private.calls_module(frame) and not torch_private.calls_operator(frame)
    )


def find(frame: FrameType | None) -> tuple[FrameType | None, list[FrameType]]:
    """The innermost frame of the user's, and the library frames inside it, innermost first."""
    found, inside = _find_in_thread(frame)
    if found is None and (caller := _backward_caller()):
        found, outer = _find_in_thread(caller)
        inside += outer
    return (found, inside) if found else _installed_program(inside)


def _find_in_thread(frame: FrameType | None) -> tuple[FrameType | None, list[FrameType]]:
    inside: list[FrameType] = []
    while frame is not None:
        code = frame.f_code
        owner = _owners.get(code.co_filename) or _classify(frame)
        if owner == _USER:
            return frame, inside
        if owner == _LIBRARY or code.co_name in QUIET:
            inside.append(frame)
        elif code is _RANK_ENTRY:
            return _installed_test(inside)
        frame = frame.f_back
    return None, inside


def _installed_program(frames: list[FrameType]) -> tuple[FrameType | None, list[FrameType]]:
    """Where the whole program is installed code, the site is its innermost line outside torch."""
    for index, frame in enumerate(frames):
        package = c10d_private.module_of(frame).partition(".")[0]
        is_beneath = package in ("torch", "fsdp_lite") or package in sys.stdlib_module_names
        if not is_beneath and not is_harness(frame.f_code.co_filename):
            return frame, frames[:index]
    return None, frames


def _installed_test(frames: list[FrameType]) -> tuple[FrameType | None, list[FrameType]]:
    """With no frame of the user's, the site is in the innermost code that a test runner called."""
    for index, frame in enumerate(frames):
        called = frame.f_back is not None and _owners[frame.f_back.f_code.co_filename] == _HARNESS
        if called and not str(frame.f_globals.get("__name__")).startswith(_PASSED_THROUGH):
            return frame, frames[:index]
    return (frames[-1], frames[:-1]) if frames else (None, [])


def _backward_caller() -> FrameType | None:
    """On a GPU, backward() runs in a thread of autograd's, while its caller waits."""
    main = threading.main_thread().ident or 0
    if threading.get_ident() != main and c10d_private.is_in_backward():
        frame = sys._current_frames().get(main)
        if frame and torch_private.runs_backward(frame):
            return frame
    return None


def is_quiet(frame: FrameType | None) -> bool:
    """Whether the call comes from one of our assertions, and so is left out of recordings."""
    codes = (inner.f_code for inner in find(frame)[1])
    return any(code.co_name in QUIET and is_harness(code.co_filename) for code in codes)


def brief(error: BaseException) -> str:
    words = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    return f"{type(error).__name__}: {words}".splitlines()[0][:120].rstrip(": ")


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
