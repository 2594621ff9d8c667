"""What both of torch's test cases need to launch their ranks here, and to be told the verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import unittest
from collections.abc import Callable, Iterator

import pytest

from ..._core import environment
from ..._core import settings as _settings
from ..._core.environment import ProcessEnv
from ..._core.errors import BadInput
from ..._core.policy import Policy
from ..._core.settings import Keywords
from ..._item.item_job import ItemJob
from ..._launch.devices.choice import Needs, Placement
from ..._launch.plan import Result
from ..._plugin import relays
from ..._plugin.hookspecs import Services
from ..._plugin.requirements import Requirements
from ..._rank.context import Job
from ..._verdict import stray_errors
from ..._verdict.judge import Verdict
from .torch_harness import Harness

# As under torch's harness: ranks set up no fixture, and meet in a file of this machine.
_TORCHS_HARNESS = Policy(
    torchrun_variables=False,
    may_span_nodes=False,
    may_reuse_ranks=False,
    all_fixtures_per_rank=True,
    params_from_pytest=False,
)


class RanksFailed(RuntimeError):
    """A failed verdict. It is a RuntimeError, as under torch's harness: a test may expect one."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(f"{verdict.causes[0].summary}\n\n{verdict.text}")
        self.verdict = verdict


@dataclasses.dataclass(frozen=True)
class SuiteTest:
    """One test of torch's harness, in the pytest process."""

    services: Services
    harness: Harness
    item: pytest.Function

    def say(self, *lines: str) -> None:
        self.services.add_summary_lines(self.item, *lines)

    def stays(self, why: str) -> None:
        """Notes that torch's own launcher runs it, since its class does `why`."""
        self.say(f"{{}} stayed on torch's launcher: {self._class_name} {why}")

    def check_size(self, size: int) -> None:
        __tracebackhide__ = True
        _settings.world_size(f"{self._class_name}.world_size", size, self.services.settings)

    def launch(
        self,
        size: int,
        process_env: ProcessEnv,
        wrap: Callable[[ItemJob], Job],
        exit_is_no_fault: bool = False,
        keep_ranks_for: str = "",
    ) -> Result:
        """Runs its ranks, and gives their output to pytest. The last two are the Policy's."""
        __tracebackhide__ = True
        services, settings = self.services, self.services.settings
        wanted = Requirements(
            Needs(size),
            Keywords(timeout=settings.timeout or self.harness.timeout(self.item.instance)),
            dataclasses.replace(
                _TORCHS_HARNESS,
                exit_is_no_fault=exit_is_no_fault,
                keep_ranks_for=keep_ranks_for,
                skip_codes=self.harness.skips,
            ),
            wrap_job=wrap,
        )
        with _in_process_env(process_env):
            # These suites count the GPUs and choose among them, so they get them all.
            gpus = 0 if settings.device == "cpu" else len(services.inventory().gpus)
            placement = Placement("cuda" if gpus else "cpu", "gloo", gpus)
            result = services.launch(self.item, wanted, placement)
        self.say(f"{{}} of torch's harness, start: {result.route}", *result.summary_lines)
        for phase in ("setup", "call", "teardown"):
            relays.sections(self.item, result, phase, "call")
        if result.quit:
            pytest.exit("Quitting debugger")
        return result

    def raise_if_failed(self, verdict: Verdict, result: Result) -> None:
        """Raises for a failed verdict. Else it warns of exceptions in the ranks' threads."""
        __tracebackhide__ = True
        if verdict.outcome == "failed":
            expected = [cause.done.xfail if cause.done else None for cause in verdict.causes]
            if None not in expected:
                pytest.xfail(expected[0] or "")
            raise RanksFailed(verdict)
        stray_errors.warn(result.extras)

    def skip(self, verdict: Verdict, for_lack_of_gpus: bool) -> None:
        __tracebackhide__ = True
        reason = verdict.causes[0].summary
        if for_lack_of_gpus:
            fail = self.services.settings.missing_gpu == "fail"
            self.say(f"{{}} {'failed' if fail else 'skipped'} for lack of GPUs")
            if fail:
                raise BadInput(f"{reason} (--distgpu-missing-gpu=fail)")
        raise unittest.SkipTest(reason)

    @property
    def _class_name(self) -> str:
        return str(getattr(self.item.cls, "__name__", ""))


@contextlib.contextmanager
def _in_process_env(process_env: ProcessEnv) -> Iterator[None]:
    """Runs the block in the environment that the test had when it started its processes."""
    now = environment.current()
    environment.apply(process_env)
    try:
        yield
    finally:
        environment.apply(now)
