"""Keeps the two modes on. torch's modes belong to one thread, so each thread has to enter them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import gpus
from .functions import FunctionMode
from .nccl import handles
from .operators import OperatorMode

_functions, _operators = FunctionMode(), OperatorMode()  # type: ignore[no-untyped-call]


def _take_off(length: Callable[[], int], pop: Callable[[], Any]) -> list[Any]:
    return [pop() for _ in range(length())][::-1]


def switch(on: bool) -> bool:
    """Turns the modes on or off in this thread, under any others. Returns whether they were on."""
    functions = _take_off(torch._C._len_torch_function_stack, torch._C._pop_torch_function_stack)
    operators = _take_off(
        torch._C._len_torch_dispatch_stack, lambda: torch._C._pop_torch_dispatch_stack(None)
    )
    was_on = _operators in operators
    functions = [mode for mode in functions if mode is not _functions]
    operators = [mode for mode in operators if mode is not _operators]
    if on:
        # torch requires a default device to be the lowest.
        lowest = sum(isinstance(mode, torch.utils._device.DeviceContext) for mode in functions)
        functions.insert(lowest, _functions)
        operators.insert(0, _operators)
    for mode in functions:
        torch._C._push_on_torch_function_stack(mode)
    for mode in operators:
        torch.utils._python_dispatch._push_mode(mode)
    # Where the function mode is off, this sends torch.tensor()'s device through the other.
    torch._C._set_only_lift_cpu_tensors(on)
    return was_on


@contextlib.contextmanager
def switched(on: bool) -> Iterator[None]:
    was_on = switch(on)
    try:
        yield
    finally:
        switch(was_on)


def with_switch(plain: Callable[[Any], None], on: bool) -> Callable[[Any], None]:
    """For the methods that a `Thread` calls as it starts and ends. No frame of ours stays."""

    def method(thread: Any) -> None:
        plain(thread)
        if not isinstance(thread, threading._DummyThread):
            switch(on)

    return method


def in_callbacks(plain: Callable[..., Any]) -> Callable[..., Any]:
    """For `Future.then` and its like, whose callbacks may run on a thread of gloo's."""

    @functools.wraps(plain)
    def add(future: Any, callback: Callable[[Any], Any]) -> Any:
        __tracebackhide__ = True
        device = gpus.thread.current

        def simulated(done: Any) -> Any:
            before, gpus.thread.current = gpus.thread.current, device
            try:
                with switched(True):
                    handles.after_any_wait()
                    result = callback(done)
                    handles.before_any_call()
                    return result
            finally:
                gpus.thread.current = before

        return plain(future, simulated)

    return add
