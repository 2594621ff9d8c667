"""The life of a rank: wait for a job, run it, report, and exit or wait for the next."""

from __future__ import annotations

import dataclasses
import hashlib
import os
import pickle
import random
import signal
import sys
import threading
import traceback
from typing import Any, NoReturn

from .._check import call_log, jitter, kernels
from .._core import coverage, environment, procfs, stacks, torch_private
from .._core.channel import Channel
from .._core.messages import Covered, Finished, Release, Start, Started
from . import context, debugger, errors, exits, group, steps, streams, watcher
from .context import Job, Rank

_measuring: Any = None


def serve(fds: list[int], stack_file: str, parent: int) -> NoReturn:
    """Makes this process a rank. `fds` are its control and watch sockets, stdout and stderr."""
    stacks.as_rank(lambda: _serve_and_exit(fds, stack_file, parent))


def _serve_and_exit(fds: list[int], stack_file: str, parent: int) -> NoReturn:
    code = 1
    try:
        procfs.signal_on_parent_death(signal.SIGKILL)
        if os.getppid() == parent:
            code = _serve(fds, stack_file)
    except EOFError:
        pass  # the supervisor has no more use for us
    except BaseException:
        traceback.print_exc()
    finally:
        exits.leave(code)


def _serve(fds: list[int], stack_file: str) -> int:
    for fd in fds:
        os.set_inheritable(fd, False)
    procfs.own_file_offsets()
    control = Channel(fds[0])
    streams.connect(fds[2], fds[3])
    exits.leave_a_stack(stack_file)
    debugger.install()
    watcher.start(Channel(fds[1]), _coverage_so_far)
    message = control.receive()
    code = 1
    while isinstance(message, Start):
        rank = context.current = Rank(message, control, os.getpid(), call_log.write)
        finished = _run(rank)
        code = finished.exit_code
        rank.send(finished)
        # Not held back by the gate: a crash in an exit handler is news at once.
        handled = None if finished.reusable else errors.attempt("exit", exits.run_handlers)
        if handled and handled.outcome != "passed":
            rank.report(dataclasses.replace(handled, outcome="failed"))
            return code
        message = control.receive()
        while not isinstance(message, Start | Release):
            message = control.receive()  # a late answer to a question that we gave up on
    context.require("the exit").report(errors.attempt("exit", _close))
    return code


def _run(rank: Rank) -> Finished:
    global _measuring
    start = rank.start
    environment.apply(start.process_env)
    call_log.begin(start)
    modules = len(sys.modules) if "torch" in sys.modules else None
    jobs: list[Job] = []
    loading = errors.attempt("setup", lambda: jobs.append(_load(rank)))
    if loading.outcome != "passed":
        rank.report(loading)
        return Finished()
    handlers = exits.handler_count()
    seed(f"{start.seed}:{start.rank}")
    jitter.at_start()
    code = jobs[0].run(rank)
    if covered := _coverage_so_far():
        rank.send(covered)
        _measuring.stop()
        _measuring = None
    reusable = (
        start.reuse
        and group.is_as_opened()
        and exits.handler_count() == handlers
        and threading.active_count() == 1
        and not procfs.children()
    )
    imported = () if modules is None else _torch_modules_after(modules)
    return Finished(code, reusable, imported, reusable and bool(torch_private.open_groups()))


def _load(rank: Rank) -> Job:
    global _measuring
    start = rank.start
    steps.run_once(steps.ImportTorch(start.simulated_gpus))
    import torch

    torch_private.forget_gpu_count()
    torch.set_num_threads(start.threads)
    jitter.configure(start)
    if start.check or start.jitter is not None:
        kernels.attach()
    else:
        kernels.detach()
    rank.send(Started(kernels.unavailable if start.check else None))
    if start.coverage:
        _measuring = coverage.start(start.coverage)
    if todo := [step for step in start.steps if not steps.is_done(step)]:
        seed(start.seed)  # values drawn on import are the same everywhere, as after a fork
        reads = environment.RankReads().start()
        for step in todo:
            steps.run_once(step)
        reads.stop()
        if not reads.first:  # else the imports may have set variables for this rank
            environment.apply(start.process_env)
    job: Job = pickle.loads(start.job)
    return job


def seed(text: str) -> None:
    import torch

    digest = hashlib.sha256(text.encode(errors="replace")).digest()
    number = int.from_bytes(digest[:4], "big")
    random.seed(digest)
    # torch.manual_seed() formats a traceback for each kind of device, which takes milliseconds.
    torch.default_generator.manual_seed(number)
    if torch.backends.cuda.is_built():
        torch.cuda.manual_seed_all(number)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(number)


def _coverage_so_far() -> Covered | None:
    return Covered(coverage.collect(_measuring)) if _measuring else None


def _torch_modules_after(count: int) -> tuple[str, ...]:
    new = list(sys.modules)[count:] if len(sys.modules) > count else []
    # torch's test helpers change global flags when imported.
    return tuple(n for n in new if n.startswith("torch.") and not n.startswith("torch.testing"))


def _close() -> None:
    if "torch.distributed" in sys.modules:
        group.close()
