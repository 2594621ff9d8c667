"""The private torch names that running its test cases leans on. torch is imported on first use."""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import logging
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import pytest

from ..._core import shapes
from ..._core.torch_private import SUITE_MODULE

_METHODS = {
    "_start_processes": ["self", "proc"],
    "_join_processes": ["self", "fn"],
    "_check_return_codes": ["self", "fn", "elapsed_time"],
    "_run": ["rank", "test_name", "file_name", "parent_pipe", "kwargs"],
    "join_or_run": ["self", "fn"],
    "run_test": ["self", "test_name", "parent_pipe"],
}
_CONTINUOUS_METHODS = {
    "_init_pg": ["rank", "world_size", "rdvz_file"],
    "_run_test_given_id": ["test_id", "kwargs"],
    "_spawn_processes": ["world_size"],
    "_worker_loop": ["rank", "world_size", "rdvz_file", "task_queue", "completion_queue"],
    "_worker_run_main_wait": ["self", "fn"],
}
_A_MONTH = 30 * 86400  # seconds
_GPU_SKIPS = ("multi-gpu", "no_cuda", "no_accelerator")
_SEEDING = ("torch._dynamo.eval_frame", "torch.cuda", "torch.random", "torch.xpu")


class Harness:
    """torch's `MultiProcessTestCase`, in the shape that we know. Raises BadInput for another."""

    def __init__(self, module: Any) -> None:
        base: Any = getattr(module, "MultiProcessTestCase", None)
        missing = [n for n in ("TEST_SKIPS", "get_timeout", "logger") if not hasattr(module, n)]
        if not hasattr(base, "TEST_ERROR_EXIT_CODE"):
            missing.append("MultiProcessTestCase.TEST_ERROR_EXIT_CODE")
        for name, parameters in _METHODS.items():
            if shapes.parameters(getattr(base, name, None)) != parameters:
                missing.append(f"MultiProcessTestCase.{name}({', '.join(parameters)})")
        if missing:
            raise shapes.unknown_torch("--distgpu-torch-suites", missing, "on torch's own launcher")
        self._module = module
        self.base = base
        continuous = getattr(module, "MultiProcContinuousTest", None)  # an older torch has none
        self.continuous = Continuous(continuous) if continuous else None
        self.error_code: int = base.TEST_ERROR_EXIT_CODE
        skips = module.TEST_SKIPS
        self.skip_code: int = skips["generic"].exit_code
        self.skips: dict[int, str] = {skip.exit_code: skip.message for skip in skips.values()}
        self.gpu_skips = {s.exit_code for name, s in skips.items() if name.startswith(_GPU_SKIPS)}

    def continues(self, cls: Any) -> bool:
        """Whether it is a subclass of `MultiProcContinuousTest`."""
        return self.continuous is not None and issubclass(cls, self.continuous.base)

    def timeout(self, case: Any) -> float:
        return float(self._module.get_timeout(case.id()))

    def overrides(self, case: Any, name: str) -> bool:
        return inspect.getattr_static(case, name) is not vars(self.base)[name]

    def joins_by_itself(self, case: Any) -> bool:
        return self.overrides(case, "_join_processes") or self.overrides(case, "join_or_run")

    def judges_by_itself(self, case: Any) -> bool:
        return self.overrides(case, "_check_return_codes")

    def cache_sources(self, classes: Iterable[type]) -> None:
        """Reads the source files that each rank would, when `run_test` seeds torch.

        Seeding formats the stack, and so loads the files of all its frames.
        """
        traceback.extract_stack()
        for name in {*_SEEDING, *(base.__module__ for cls in classes for base in cls.__mro__)}:
            linecache.getlines(getattr(sys.modules.get(name), "__file__", None) or "")

    def start_quietly(self, start: Callable[[object], None], process_type: object) -> None:
        """Calls torch's `start` with its logger off: it would log ids that no process has yet."""
        __tracebackhide__ = True
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self._module.logger, "disabled", True)
            start(process_type)

    def check_return_codes(self, case: Any, test: object, elapsed: float) -> None:
        __tracebackhide__ = True
        case._check_return_codes(test, elapsed)

    @contextlib.contextmanager
    def redirected(
        self, case: Any, start: Callable[..., None], join: Callable[..., None], check: Any
    ) -> Iterator[None]:
        """For `case` alone. Each is given torch's own method, then that method's arguments."""

        def method(ours: Callable[..., None], theirs: Callable[..., None]) -> Callable[..., None]:
            def redirect(self: Any, *args: Any, **kwargs: Any) -> None:
                __tracebackhide__ = True
                bound = functools.partial(theirs, self)
                return ours(bound, *args, **kwargs) if self is case else bound(*args, **kwargs)

            return redirect

        names = {"_start_processes": start, "_join_processes": join, "_check_return_codes": check}
        with pytest.MonkeyPatch.context() as patch:
            for name, ours in names.items():
                patch.setattr(self.base, name, method(ours, getattr(self.base, name)))
            yield

    def run(self, cls: Any, *arguments: object, **keywords: object) -> None:
        """What torch's harness calls in a process, less the words that our report has anyway."""
        __tracebackhide__ = True
        self._module.logger.addFilter(_is_no_traceback)
        _print_no_repro()
        cls._run(*arguments, **keywords)


class Continuous:
    """torch's `MultiProcContinuousTest`."""

    def __init__(self, base: Any) -> None:
        self.base = base
        self._unknown = [
            name
            for name, parameters in _CONTINUOUS_METHODS.items()
            if shapes.parameters(getattr(base, name, None)) != parameters
        ]

    def obstacle(self, cls: Any) -> str | None:
        """Why our ranks cannot stand for the class's workers, if they cannot."""
        if self._unknown:
            return f"comes from a torch whose {self._unknown[0]} we do not know"
        if inspect.getattr_static(cls, "_worker_loop") is not vars(self.base)["_worker_loop"]:
            return "runs its workers in its own way"
        return None

    @contextlib.contextmanager
    def spawning_by(self, cls: Any, start: Callable[[int], None]) -> Iterator[None]:
        """For `cls` alone, `start` is given the size in place of torch's starting processes."""
        plain = vars(self.base)["_spawn_processes"].__func__

        def spawn(kind: Any, world_size: int) -> None:
            __tracebackhide__ = True
            if kind is cls:
                start(int(world_size))
            else:
                plain(kind, world_size)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.base, "_spawn_processes", classmethod(spawn))
            yield

    def install_workers(self, cls: Any, workers: Sequence[object]) -> None:
        cls.processes, cls.task_queues, cls.completion_queues = (list(workers) for _ in range(3))
        with tempfile.NamedTemporaryFile(delete=False) as file:  # for tearDownClass to remove
            cls.rdvz_file = file.name

    def forget_workers(self, cls: Any) -> None:
        """Has the class, or a subclass, start new ones if it runs again."""
        cls._processes_spawned = False

    def open(self, cls: Any, rank: int, world_size: int, file: str, timeout: float) -> None:
        """Opens the class's group in a rank. `timeout` is the test's."""
        __tracebackhide__ = True
        _print_no_repro()
        if cls.timeout is self.base.timeout:
            # A wait that will expire within the test is no deadlock, and would get no report.
            cls.timeout = max(cls.timeout, timedelta(seconds=min(2 * timeout, _A_MONTH)))
        cls.rank, cls.world_size = rank, world_size
        cls._init_pg(rank, world_size, file)

    def run(self, cls: Any, test_id: str) -> None:
        __tracebackhide__ = True
        cls._run_test_given_id(test_id)


def _print_no_repro() -> None:
    vars(sys.modules["torch.testing._internal.common_utils"])["PRINT_REPRO_ON_FAILURE"] = False


def harness() -> Harness | None:
    """torch's harness, or None if nothing has imported it."""
    module = sys.modules.get(SUITE_MODULE)
    return None if module is None else _harness(module)


_harness = functools.cache(Harness)


def _is_no_traceback(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Caught exception")
