"""The job behind a DistributedTestCase that unittest, not pytest, runs."""

from __future__ import annotations

import os
import pickle
import sys
import unittest
from dataclasses import dataclass
from typing import Any

from .._core import pickling
from .._core.messages import LoadStep
from .._rank import function_jobs
from .._rank.context import Rank
from .._rank.steps import ImportFile

_MAIN = "__mp_main__"  # multiprocessing's name for a main module that is imported again


@dataclass(frozen=True)
class CaseJob:
    """Runs one test method, with its setUp and setUpClass, by unittest's own machinery."""

    module: str
    cls: str | bytes  # its name in the module, or the class itself
    method: str

    @classmethod
    def of(cls, case: unittest.TestCase) -> tuple[CaseJob, tuple[LoadStep, ...]]:
        kind = type(case)
        module = sys.modules[kind.__module__]
        file = getattr(module, "__file__", None)
        if not file or vars(module).get(kind.__name__) is not kind:
            whole = pickling.dumps(kind, kind.__name__, "Define it at the top of a file.")
            return cls("", whole, case._testMethodName), ()
        name = _MAIN if module.__name__ == "__main__" else module.__name__
        step = ImportFile(os.path.abspath(file), name, module.__package__ or "")
        return cls(name, kind.__name__, case._testMethodName), (step,)

    def run(self, rank: Rank) -> int:
        def call() -> None:
            if isinstance(self.cls, bytes):
                kind = pickle.loads(self.cls)
            else:
                kind = getattr(sys.modules[self.module], self.cls)
            result = _Result()
            case = kind(self.method)
            # An expected failure is judged once, on the verdict of all ranks.
            for owner in (kind, getattr(kind, self.method)):
                if getattr(owner, "__unittest_expecting_failure__", False):
                    owner.__unittest_expecting_failure__ = False
            unittest.TestSuite([case]).run(result)
            if result.raised:
                raise result.raised[0]
            if result.skipped:
                raise unittest.SkipTest(result.skipped[0][1])

        return function_jobs.run_as_call(rank, call)


class _Result(unittest.TestResult):
    def __init__(self) -> None:
        super().__init__()
        self.raised: list[BaseException] = []

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        self.raised.append(err[1])

    addFailure = addError

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err is not None:
            self.raised.append(err[1])
