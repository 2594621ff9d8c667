"""Shows the check each operator that touches a busy storage, at no cost while none is busy.

Each operator that uses values has a kernel under a dispatch key that no tensor carries. The key is
put into the thread's own set only while a watched call is in flight. A dispatch mode could not be
switched so: torch saves and restores that set in many places, and with the Python key restored and
no mode on the stack it fails an assertion. A mode would also see every view, which triples the
cost, and makes composite operators take other paths.

Where torch has restored an older set, `resume()` puts it right. If the key is left on, the next
operator turns it off.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from .._core import torch_private
from . import c10d_private, call_sites, operands
from .operands import Operands
from .patches import Function, Patches

if TYPE_CHECKING:
    from torch.autograd.graph import Node
    from torch.utils.hooks import RemovableHandle

# Above autograd, and kept by torch for uses outside itself (c10/core/DispatchKey.h).
_KEY = "TESTING_ONLY_GenericMode"
_OUTSIDE_BACKWARD = -1

See = Callable[[Operands, tuple[Any, ...], dict[str, Any]], None]


class _WatchState(threading.local):
    in_compiled_code = False
    followed_task = _OUTSIDE_BACKWARD


@dataclass
class _Pass:
    """A backward pass of the test's thread."""

    roots: Iterable[Any]  # tensors or gradient edges
    watched: bool  # each of its nodes has the key on
    hooks: list[RemovableHandle] = field(default_factory=list)

    def nodes(self) -> set[Node]:
        found: set[Node] = set()
        todo = [
            getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in self.roots
        ]
        while todo:
            if (node := todo.pop()) is not None and node not in found:
                found.add(node)
                todo += [following for following, _ in node.next_functions]
        return found


class Watch:
    """Calls `see` before each operator that is given a tensor whose storage's id is in `busy`."""

    def __init__(self, busy: dict[int, Any], see: See) -> None:
        import torch

        self._busy, self._see = busy, see
        self._key = c10d_private.DispatchKey(_KEY)
        self._thread = _WatchState()
        self._patches = Patches()
        self._knows_compiler = False
        self._passes: list[_Pass] = []  # that are running, outermost first
        self._last_pass_started_a_call = self._this_pass_started_a_call = False
        self._mode = _mode_class(see)()
        self._library = torch.library.Library("aten", "IMPL")
        self._functional = torch.library.Library("_c10d_functional", "IMPL")
        kernel = self._make_kernel()
        for name in operands.operators_that_use_values():
            self._library.impl(name, functools.partial(kernel, Operands(name)), _KEY)
        wait = Operands(operands.FUNCTIONAL_WAIT)
        self._functional.impl(operands.FUNCTIONAL_WAIT, functools.partial(kernel, wait), _KEY)
        for method in (self.resume, self._resume_in_node, self._on_python_event):
            torch_private.hide_from_compiler(method)

    def install(self, patches: Patches) -> None:
        """Wraps the places where torch restores the keys. The kernels are never removed."""
        import torch

        self._patches, self._knows_compiler = patches, False
        patches.wrap(torch.autograd, c10d_private.RUN_BACKWARD, self._running_backward)
        patches.wrap(torch.inference_mode, "__exit__", self._resuming_after)

    def reset(self) -> None:
        """Forgets what an earlier test did."""
        self._key.include(False)
        self._last_pass_started_a_call = False

    def start(self) -> None:
        """This thread has started a watched call."""
        self._meet_compiler()
        self.resume()
        if c10d_private.graph_task() != _OUTSIDE_BACKWARD:
            self._this_pass_started_a_call = True
            if not (self._passes and all(each.watched for each in self._passes)):
                self._follow_passes()

    def resume(self) -> None:
        self._key.include(bool(self._busy) and not self._thread.in_compiled_code)

    def pause_if_idle(self) -> None:
        if not self._busy:
            self._key.include(False)

    def hiding(self, function: Function, *args: Any) -> Any:
        """Calls a backend unwatched. gloo's threads take over the keys of the one that calls."""
        __tracebackhide__ = True
        with self._key.excluded():
            return function(*args)

    def _make_kernel(self) -> Function:
        import torch

        busy, see, mode = self._busy, self._see, self._mode
        include, exclude = self._key.include, self._key.exclude
        plain = frozenset((torch.Tensor, torch.nn.Parameter))
        storage_id, has_function_mode = c10d_private.storage_id(), c10d_private.has_function_mode()
        no_torch_function = torch_private.no_torch_function()

        def is_of_interest(values: Iterable[Any]) -> bool:
            for value in values:
                kind = type(value)
                if kind in plain:
                    try:
                        if storage_id(value) in busy:
                            return True
                    except RuntimeError:  # it is sparse, or wrapped by torch.func
                        pass
                elif kind is list:
                    if value and type(value[0]) is not int and is_of_interest(value):
                        return True
                elif issubclass(kind, torch.Tensor):
                    return True
            return False

        def kernel(operator: Operands, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not busy:
                include(False)
            exclude(True)
            try:
                special = is_of_interest(args) or (kwargs and is_of_interest(kwargs.values()))
                if not special and not has_function_mode():
                    return operator.call(*args, **kwargs)
                with no_torch_function():  # it has had its turn
                    if not busy:
                        return operator.call(*args, **kwargs)
                    see(operator, args, kwargs)
                    if not c10d_private.goes_to_a_subclass(operator.tensors(args, kwargs)):
                        return operator.call(*args, **kwargs)
                    # Inside __torch_dispatch__, only a mode sees what is done with inner tensors.
                    with c10d_private.pushed(mode):
                        return operator.call(*args, **kwargs)
            finally:
                exclude(False)

        torch_private.hide_from_compiler(kernel)
        call_sites.pass_through(kernel)
        return kernel

    def _resuming_after(self, plain: Function) -> Function:
        def leave(*args: Any, **kwargs: Any) -> Any:
            result = plain(*args, **kwargs)
            if _is_main_thread():
                self.resume()
            return result

        return leave

    def _running_backward(self, plain: Function) -> Function:
        """The engine gives each node the keys that the pass began with (Engine::thread_main)."""

        def run_backward(roots: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not _is_main_thread() or self._thread.in_compiled_code:
                return plain(roots, *args, **kwargs)
            # Following a pass is slow, so one that is likely to start a call is watched whole.
            watched = bool(self._busy) or self._last_pass_started_a_call
            self._key.include(watched)
            self._passes.append(_Pass(roots, watched))
            try:
                return plain(roots, *args, **kwargs)
            finally:
                for hook in self._passes.pop().hooks:
                    hook.remove()
                if not self._passes:
                    self._last_pass_started_a_call = self._this_pass_started_a_call
                    self._this_pass_started_a_call = False
                self.resume()

        call_sites.pass_through(run_backward)
        return run_backward

    def _follow_passes(self) -> None:
        """Turns the key on in each node, hook and callback of the passes that began without it."""
        for each in self._passes:
            if not each.watched:
                each.watched = True
                each.hooks = [node.register_prehook(self._resume_in_node) for node in each.nodes()]
        # A tensor's hooks run before those of its node, and callbacks belong to no node.
        if sys.getprofile() is None:
            self._thread.followed_task = c10d_private.graph_task()
            sys.setprofile(self._on_python_event)

    def _resume_in_node(self, gradients: object) -> None:
        self.resume()

    def _on_python_event(self, frame: FrameType, event: str, argument: object) -> None:
        task = c10d_private.graph_task()
        # A thread of autograd's is never outside backward, and learns of the end in the next pass.
        goes_on = task == self._thread.followed_task or any(each.hooks for each in self._passes)
        if task == _OUTSIDE_BACKWARD or not goes_on:
            sys.setprofile(None)
        self.resume()

    def _meet_compiler(self) -> None:
        """Keeps the key off in compiled code, whose guards would take it for a reason to recompile.

        Its wrapper calls the first of these functions, saves the keys, and calls the second.
        """
        module = sys.modules.get(c10d_private.EVAL_FRAME)
        if module is None or self._knows_compiler:
            return
        self._knows_compiler = True
        first, second = c10d_private.SET_EVAL_FRAME
        if hasattr(module, second):
            for name, wrap in ((first, self._pausing), (second, self._switching_compiler)):
                self._patches.wrap(module, name, wrap)
                # Dynamo would undo their work on leaving a frame that it skips with its callees.
                module.skip_code(getattr(module, name).__code__)

    def _pausing(self, plain: Function) -> Function:
        def set_eval_frame(callback: object) -> object:
            self._key.include(False)
            return plain(callback)

        return set_eval_frame

    def _switching_compiler(self, plain: Function) -> Function:
        def set_eval_frame(callback: object) -> object:
            prior = plain(callback)
            self._thread.in_compiled_code = callback is not None
            if callback is not None or not self._busy or c10d_private.is_compiling():
                return prior
            if _is_main_thread() or c10d_private.is_in_backward():
                self.resume()
            return prior

        return set_eval_frame


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _mode_class(see: See) -> Any:
    class InnerWatch(c10d_private.mode_class()):  # type: ignore[misc]
        """Sees the operators that a tensor subclass runs on its inner tensors."""

        def __torch_dispatch__(
            self, operator: Any, types: Iterable[type], args: Any = (), kwargs: Any = None
        ) -> Any:
            __tracebackhide__ = True
            kwargs = kwargs or {}
            if name := c10d_private.operator_name(operator):
                if c10d_private.leaves_it_to_a_subclass(types):
                    return NotImplemented
                if found := operands.named(name):
                    see(found, args, kwargs)
            return c10d_private.bare(operator)(*args, **kwargs)

    torch_private.hide_from_compiler(InnerWatch.__torch_dispatch__)
    call_sites.pass_through(InnerWatch.__torch_dispatch__)
    return InnerWatch
