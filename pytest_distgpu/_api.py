"""`run()` and `run_script()`: ranks on demand, with or without pytest."""

from __future__ import annotations

import atexit
import os
import pickle
import sys
import unittest
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ._core import pickling
from ._core import settings as _settings
from ._core.errors import BadInput, RankFailure
from ._core.messages import Step, Stream
from ._core.settings import Settings
from ._rank.function_jobs import FunctionJob, ScriptJob
from ._verdict.judge import judge
from ._verdict.output import Captured, encodable

if TYPE_CHECKING:
    from ._launch.devices.choice import Needs
    from ._launch.launcher import Launcher
    from ._launch.plan import Result
    from ._rank.context import Job

T = TypeVar("T")
_SCRIPT_OUTPUT = 16 * 1024 * 1024  # bytes kept at each end: here the output is the result

# A launcher runs one job at a time, so each calling thread takes its own.
_idle: list[tuple[Settings, Launcher]] = []
os.register_at_fork(after_in_child=_idle.clear)


@dataclass(frozen=True)
class ScriptOutput:
    stdout: str
    stderr: str


def run(
    fn: Callable[..., T],
    *,
    world_size: int,
    args: Iterable[Any] = (),
    init: bool = True,
    backend: str | None = None,
    device: str | None = None,
    timeout: float | None = None,
    check: bool | None = None,
) -> list[T]:
    """Calls `fn(comms, *args)` on fresh ranks and returns the results by rank.

    With `init=False` no group is opened, and `comms.group` is None. Raises `RankFailure`.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise BadInput(f"run() was given {fn!r}: pass the function itself, without calling it")
    if not isinstance(args, tuple | list):
        raise BadInput(f"args is a {type(args).__name__}: pass a tuple, such as args=(value,)")
    needs, timeout, check = _keywords(world_size, backend, device, timeout, check)
    way_out = "Create it inside the function, or pass what it is made from."
    job = FunctionJob(
        pickling.dumps((fn, tuple(args)), "the function with its args", way_out, with_source=True),
        _settings.flag("init", init),
    )
    name = getattr(fn, "__qualname__", type(fn).__qualname__)
    result = launch(name, job, needs, timeout, check)
    replay(result)
    return [pickle.loads(r.phases["call"].value or b"") for r in result.run.ranks]


def run_script(
    path: str | os.PathLike[str],
    *args: object,
    world_size: int,
    backend: str | None = None,
    device: str | None = None,
    timeout: float | None = None,
    check: bool | None = None,
) -> list[ScriptOutput]:
    """Runs a file as `__main__` on each rank, as torchrun would. Raises `RankFailure`."""
    __tracebackhide__ = True
    needs, timeout, check = _keywords(world_size, backend, device, timeout, check)
    script = os.path.abspath(path)
    if not os.path.isfile(script):
        raise FileNotFoundError(f"run_script() found no file at {script}: check the path")
    job = ScriptJob(script, tuple(map(str, args)))
    result = launch(os.path.basename(script), job, needs, timeout, check, kept=_SCRIPT_OUTPUT)
    text = result.output.text
    return [ScriptOutput(text(rank, "stdout"), text(rank, "stderr")) for rank in range(world_size)]


def _keywords(
    world_size: object, backend: object, device: object, timeout: object, check: object
) -> tuple[Needs, float | None, bool | None]:
    from ._launch.devices.choice import Needs

    size = _settings.world_size("world_size", world_size, _settings.active[-1])
    chosen = _settings.keywords(backend=backend, device=device, timeout=timeout, check=check)
    return Needs(size, device=chosen.device, backend=chosen.backend), chosen.timeout, chosen.check


def launch(
    name: str,
    job: Job,
    needs: Needs,
    timeout: float | None = None,
    check: bool | None = None,
    *,
    steps: tuple[Step, ...] = (),
    kept: int | None = None,
) -> Result:
    """Returns only if the job passed. A skip is `unittest.SkipTest`, which pytest knows too."""
    __tracebackhide__ = True
    from ._launch.devices import choice, inventory
    from ._launch.launcher import Launcher
    from ._launch.plan import Host, Plan
    from ._launch.supervisor import blank_result

    settings = _settings.active[-1]
    placement = choice.choose(needs, inventory.take(), settings)
    if isinstance(placement, choice.Unavailable):
        raise (RankFailure if placement.fail else unittest.SkipTest)(placement.reason)
    checked = check is not False and not settings.no_check
    size = needs.world_size or 1
    plan = Plan(
        name, size, placement, pickle.dumps(job), timeout or settings.seconds, checked, steps
    )
    result = blank_result(plan)
    if kept:
        result.output = Captured(kept)
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT") or 1)
    launcher = _take_launcher(settings) or Launcher(settings, workers)
    try:
        launcher.upcoming = size
        launcher.run(plan, Host(), result)
    except BaseException:
        launcher.close()
        raise
    _idle.append((settings, launcher))
    verdicts = judge(result.run)
    if failed := next((verdict for verdict in verdicts if verdict.outcome == "failed"), None):
        cause = failed.causes[0]
        parts = [cause.summary.splitlines()[0]] * (cause.summary != cause.heading)
        parts += [failed.text, *result.output.ends(range(size))]
        raise RankFailure("\n\n".join(parts), cause.ranks[0] if cause.ranks else None)
    if verdicts[0].outcome == "skipped":
        raise unittest.SkipTest(verdicts[0].causes[0].summary)
    return result


def replay(result: Result) -> None:
    """Prints what the ranks printed."""
    streams: dict[Stream, Any] = {"stdout": sys.stdout, "stderr": sys.stderr}
    for record in result.run.ranks:
        for stream, file in streams.items():
            for line in result.output.text(record.rank, stream).splitlines():
                print(f"[rank {record.rank}] {encodable(line, file)}", file=file)


def _take_launcher(settings: Settings) -> Launcher | None:
    while True:
        try:
            made_for, launcher = _idle.pop()
        except IndexError:
            return None
        if made_for == settings:
            return launcher
        launcher.close()


@atexit.register
def close_launchers() -> None:
    while _idle:
        _idle.pop()[1].close()
