"""The unittest style. These tests run under pytest, and as `python test_x.py`."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import unittest
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from . import _api
from ._core import settings as _settings
from ._core.errors import BadInput, RankFailure
from ._launch.devices.choice import Needs
from ._rank import context, group
from ._unittest import attributes, case_needs
from ._unittest.case_job import CaseJob

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist

__all__ = [
    "DistributedTestCase",
    "requires_nccl",
    "run_tests",
    "skip_if_asan",
    "skip_if_lt_x_gpu",
    "with_comms",
]

T = TypeVar("T")


class DistributedTestCase(unittest.TestCase):
    """Each test, with its setUp and setUpClass, runs in `world_size` fresh processes."""

    @property
    def world_size(self) -> int:
        """Override this with a number or a property."""
        return context.current.start.world_size if context.current else _active().world_size

    @property
    def rank(self) -> int:
        return context.require("self.rank").start.rank

    @functools.cached_property  # so that setUp may assign it
    def device(self) -> torch.device:
        return group.device(context.require("self.device").start)

    @property
    def process_group(self) -> dist.ProcessGroup:
        """The default group, which the first use opens."""
        return group.open_default().group

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("setUpClass", "tearDownClass"):
            method = inspect.getattr_static(cls, name)
            if isinstance(method, classmethod) and not hasattr(method.__func__, "_in_ranks"):
                setattr(cls, name, classmethod(_only_in_ranks(method.__func__)))

    def __dir__(self) -> list[str]:
        # pytest reads every attribute in search of fixtures, and that must open no group.
        return [name for name in super().__dir__() if name not in ("device", "process_group")]

    def assertEqual(
        self,
        first: Any,
        second: Any,
        msg: Any = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        """Compares tensors, also in containers, with `torch.testing.assert_close`.

        Args:
            first: The value that the test got.
            second: The value that it should be.
            msg: Added to the failure's text.
            rtol: The relative tolerance. With neither tolerance, those of the dtype hold.
            atol: The absolute tolerance. If only one is given, the other is 0.
        """
        __tracebackhide__ = True
        from ._unittest.equality import assert_equal

        assert_equal(first, second, msg, rtol, atol, super().assertEqual)

    def assertNotEqual(
        self,
        first: Any,
        second: Any,
        msg: Any = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> None:
        """Fails where `assertEqual`, with the same arguments, passes."""
        __tracebackhide__ = True
        from ._unittest.equality import Incomparable

        try:
            self.assertEqual(first, second, rtol=rtol, atol=atol)
        except Incomparable:
            raise
        except AssertionError:
            return
        text = f"{first!r} == {second!r}"
        self.fail(text if msg is None else f"{text} : {msg}")

    def run(self, result: Any = None) -> Any:
        if context.current is not None:
            return super().run(result)
        # Under unittest's runner. Its own machinery reports what the ranks did.
        method = getattr(self, self._testMethodName)

        @functools.wraps(method)
        def on_ranks() -> None:
            try:
                _launch(self, method)
            except RankFailure as failure:
                raise self.failureException(str(failure)) from None

        replaced = {self._testMethodName: on_ranks, "setUp": _nothing, "tearDown": _nothing}
        vars(self).update(replaced)
        try:
            return super().run(result)
        finally:
            for name in replaced:
                del vars(self)[name]


setattr(DistributedTestCase, attributes.DISTRIBUTED, True)


def _active() -> _settings.Settings:
    return _settings.active[-1]


def _nothing() -> None:
    pass


def _only_in_ranks(function: Callable[[type], None]) -> Callable[[type], None]:
    @functools.wraps(function)
    def guarded(cls: type) -> None:
        if context.current is not None:
            function(cls)

    vars(guarded)["_in_ranks"] = True
    return guarded


def _launch(case: DistributedTestCase, method: Callable[[], None]) -> None:
    cls = type(case)
    size, *more = case_needs.sizes(cls, case._testMethodName, _active())
    if more:
        raise BadInput(f"{cls.__name__}.world_size has several sizes: add a subclass for each")
    job, steps = CaseJob.of(case)
    needs = case_needs.added(Needs(size), cls, method)
    _api.replay(_api.launch(case.id(), job, needs, _settings.Keywords(), steps=steps))


def _marking(attribute: str, value: object, target: T | None) -> Any:
    def mark(decorated: T) -> T:
        if not callable(decorated):
            raise BadInput(f"this decorator takes no argument, but was given {decorated!r}")
        setattr(decorated, attribute, value)
        return decorated

    return mark if target is None else mark(target)


def with_comms(test: Callable[..., Any] | None = None, /) -> Any:
    """Opens the default process group before `test`: a method, or each test of a class."""
    if test is None:
        return with_comms
    if isinstance(test, type):
        for name in unittest.defaultTestLoader.getTestCaseNames(test):
            setattr(test, name, with_comms(getattr(test, name)))
        return test
    if inspect.iscoroutinefunction(test) or not callable(test):
        raise BadInput(f"@with_comms takes a plain test method, but was given {test!r}")

    @functools.wraps(test)
    def opened(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        group.open_default()
        return test(*args, **kwargs)

    return _marking(attributes.DISTRIBUTED, True, opened)


def skip_if_lt_x_gpu(n: Any = None, /) -> Any:
    """Runs a test or class on GPUs, and skips it below `n`. Without `n`, one for each rank."""
    if n is None or callable(n):
        return _marking(attributes.GPUS, 1, n)
    return _marking(attributes.GPUS, _settings.count("skip_if_lt_x_gpu's count", n), None)


def requires_nccl(test: Any = None, /) -> Any:
    """Runs `test`, a method or a class, on NCCL with a GPU for each rank, or skips it."""
    return _marking(attributes.NCCL, True, test)


def skip_if_asan(test: Any = None, /) -> Any:
    """Skips `test`, a method or a class, under AddressSanitizer."""
    return _marking(attributes.NO_ASAN, True, test)


def run_tests() -> None:
    """Runs this file's tests under pytest, with the command line's arguments, and exits."""
    import pytest

    file = sys._getframe(1).f_globals["__file__"]
    if sys._getframe(1).f_globals["__name__"] != "__main__":
        raise BadInput('put run_tests() under `if __name__ == "__main__":`')
    script = os.path.abspath(file)
    options: list[str] = []
    names = []
    for argument in sys.argv[1:]:  # unittest's way to name a test: Class or Class.method
        owner = sys._getframe(1).f_globals.get(argument.partition(".")[0])
        if isinstance(owner, type) and options[-1:] != ["-k"]:
            names.append(f"{script}::{argument.replace('.', '::')}")
        else:
            options.append(argument)
    sys.exit(pytest.main([*(names or [script]), "-p", "distgpu", *options]))
