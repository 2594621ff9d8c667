"""`run()` and `run_script()`: ranks on demand, with or without pytest."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import sys
import unittest
from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ._core import notices, pickling, system
from ._core import settings as _settings
from ._core.errors import BadInput, RankFailure
from ._core.large_values import ValueFile
from ._core.messages import LoadStep, Stream
from ._core.settings import Keywords
from ._launch.devices.choice import Needs, Unavailable, choose
from ._rank.function_jobs import FunctionJob, ScriptJob
from ._verdict.output import KEPT, encodable

# The rest is imported once a launch is known to be possible on this system.
if TYPE_CHECKING:
    from ._launch.plan import Result
    from ._rank.context import Job
    from ._rank.steps import ImportLibrary

T = TypeVar("T")
_SCRIPT_OUTPUT = 16 * 1024 * 1024  # bytes kept at each end: here the output is the result

# Whether run() prints what the ranks printed. assert_resumes runs one job hundreds of times.
echo_output = ContextVar("echo_output", default=True)


@dataclass(frozen=True)
class ScriptOutput:
    """What one rank of `run_script()` printed."""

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
    strict: bool | None = None,
    nodes: int | Sequence[int] | None = None,
    expect_crash: Collection[int] | None = None,
    gpu_memory: int | str | None = None,
) -> list[T]:
    """Calls `fn(comms, *args)` on fresh ranks and returns the results by rank.

    Args:
        fn: Any callable. Closures, lambdas and functions of test files travel by cloudpickle.
        world_size: The number of ranks.
        args: Further arguments for `fn`, of which each rank gets a copy.
        init: Whether to open the default group first. If not, `comms.group` is None.
        backend: "gloo", "nccl" or "cpu:gloo,cuda:nccl". The default suits the device.
        device: "cpu", "cuda", or "auto" for a GPU each if there are enough.
        timeout: Seconds for the whole call. The default is that of `--distgpu-timeout`.
        check: False turns the collective check off.
        strict: True applies NCCL's rules also where the CPU or gloo is asked for. False turns off
            those rules and the search for missing waits.
        nodes: The number of machines that the ranks seem to be on, or the ranks of each.
        expect_crash: Ranks that must die, while the others pass. Their results are None.
        gpu_memory: The memory of each simulated GPU: bytes, or a text such as "24GiB".

    Raises:
        RankFailure: A rank failed, crashed or hung.
        unittest.SkipTest: A rank skipped, or GPUs are missing.
        ValueError: An argument is bad or cannot be pickled.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise BadInput(f"run() was given {fn!r}: pass the function itself, without calling it")
    if not isinstance(args, tuple | list):
        raise BadInput(f"args is a {type(args).__name__}: pass a tuple, such as args=(value,)")
    keywords = _settings.keywords(
        backend=backend,
        device=device,
        timeout=timeout,
        check=check,
        strict=strict,
        nodes=nodes,
        expect_crash=expect_crash,
        gpu_memory=gpu_memory,
    )
    needs = _needs(world_size, keywords)
    way_out = "Create it inside the function, or pass what it is made from."
    name = getattr(fn, "__qualname__", type(fn).__qualname__)
    init = _settings.flag("init", init)
    system.require_posix()
    from ._launch.template import libraries

    with contextlib.ExitStack() as files:

        def value_file() -> str:
            return files.enter_context(contextlib.closing(ValueFile())).path

        imports: list[str] = []
        call = pickling.dumps(
            (fn, tuple(args)),
            "the function with its args",
            way_out,
            with_source=True,
            large=value_file(),
            imports=imports,
        )
        job = FunctionJob(call, init, tuple(value_file() for _ in range(world_size)))
        wanted = libraries.of_pickle(imports)
        result = launch(name, job, needs, keywords, libraries=wanted, wants_group=init)
        if echo_output.get():
            replay(result)
        results: list[Any] = [
            None if result.run.died_as_expected(r) else pickle.loads(r.phases["call"].value or b"")
            for r in result.run.ranks
        ]
    return results


def run_script(
    path: str | os.PathLike[str],
    *args: object,
    world_size: int,
    backend: str | None = None,
    device: str | None = None,
    timeout: float | None = None,
    check: bool | None = None,
    strict: bool | None = None,
    nodes: int | Sequence[int] | None = None,
    expect_crash: Collection[int] | None = None,
    gpu_memory: int | str | None = None,
) -> list[ScriptOutput]:
    """Runs a file as `__main__` on each rank, as torchrun would, and returns what each printed.

    Args:
        path: The script.
        *args: Its command line. Each goes through `str()`.
        world_size: The number of ranks.
        backend: As for `run()`. It decides what the machine must have; the script opens the group.
        device: As for `run()`.
        timeout: As for `run()`.
        check: As for `run()`.
        strict: As for `run()`.
        nodes: As for `run()`.
        expect_crash: As for `run()`. The output of such a rank is what it printed until it died.
        gpu_memory: As for `run()`.

    Raises:
        FileNotFoundError: There is no such script. Otherwise, it raises what `run()` does.
    """
    __tracebackhide__ = True
    keywords = _settings.keywords(
        backend=backend,
        device=device,
        timeout=timeout,
        check=check,
        strict=strict,
        nodes=nodes,
        expect_crash=expect_crash,
        gpu_memory=gpu_memory,
    )
    needs = _needs(world_size, keywords)
    script = os.path.abspath(path)
    if not os.path.isfile(script):
        raise FileNotFoundError(f"run_script() found no file at {script}: check the path")
    job = ScriptJob(script, tuple(map(str, args)))
    system.require_posix()
    from ._launch.template import libraries

    name, wanted = os.path.basename(script), libraries.of_script(script)
    result = launch(name, job, needs, keywords, libraries=wanted, output_limit=_SCRIPT_OUTPUT)
    text = result.output.text
    return [ScriptOutput(text(rank, "stdout"), text(rank, "stderr")) for rank in range(world_size)]


def _needs(world_size: object, keywords: Keywords) -> Needs:
    size = _settings.world_size("world_size", world_size, _settings.active[-1])
    return Needs.of(size, keywords)


def launch(
    name: str,
    job: Job,
    needs: Needs,
    keywords: Keywords,
    *,
    steps: tuple[LoadStep, ...] = (),
    libraries: tuple[ImportLibrary, ...] = (),
    wants_group: bool = False,
    output_limit: int = KEPT,
) -> Result:
    """Runs a job, and returns if it passed. A skip is `unittest.SkipTest`, which pytest knows."""
    __tracebackhide__ = True
    system.require_posix()
    from ._launch import launchers
    from ._launch.devices import inventory
    from ._launch.plan import Host, LaunchPlan
    from ._verdict import stray_errors
    from ._verdict.judge import judge

    settings = _settings.active[-1]
    placement = choose(needs, inventory.take(), settings)
    if isinstance(placement, Unavailable):
        raise (RankFailure if placement.fail else unittest.SkipTest)(placement.reason)
    size = needs.world_size or 1
    plan = LaunchPlan.of(name, size, placement, job, keywords, settings)
    plan = dataclasses.replace(
        plan,
        steps=steps,
        libraries=libraries,
        wants_group=wants_group,
        next_world_size=size,
        output_limit=output_limit,
    )
    with launchers.borrow() as launcher:
        result = launcher.run(plan, Host())
    if _settings.summary_lines is not None:
        _settings.summary_lines += result.summary_lines
    if len(_settings.active) == 1:  # with no pytest run there will be no summary
        for text in notices.take():
            print(f"distgpu: {text}", file=sys.stderr)
    verdicts = judge(result.run)
    if failed := next((verdict for verdict in verdicts if verdict.outcome == "failed"), None):
        cause = failed.causes[0]
        parts = [failed.text, *result.output.ends(range(size))]
        if cause.summary != cause.heading:
            parts.insert(0, cause.summary.splitlines()[0])
        raise RankFailure("\n\n".join(parts), cause.ranks[0] if cause.ranks else None)
    if verdicts[0].outcome == "skipped":
        raise unittest.SkipTest(verdicts[0].causes[0].summary)
    stray_errors.warn(result.extras)
    return result


def replay(result: Result) -> None:
    """Prints what the ranks printed."""
    streams: dict[Stream, Any] = {"stdout": sys.stdout, "stderr": sys.stderr}
    for record in result.run.ranks:
        for stream, file in streams.items():
            for line in result.output.text(record.rank, stream).splitlines():
                print(f"[rank {record.rank}] {encodable(line, file)}", file=file)
