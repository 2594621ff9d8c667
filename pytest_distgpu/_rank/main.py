"""The life of a rank: wait for a job, run it, report, and exit or wait for the next."""

from __future__ import annotations

import dataclasses
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from .._check import call_log, jitter, kernels
from .._core import coverage, environment, notices, procfs, stacks, torch_private
from .._core.channel import Channel
from .._core.messages import (
    Connect,
    Connected,
    Covered,
    Finished,
    Release,
    Start,
    Started,
)
from . import (
    context,
    debugger,
    errors,
    exits,
    function_jobs,  # noqa: F401  (else each rank of a fresh template would import it)
    group,
    imports,
    loading,
    open_files,
    steps,
    stray_errors,
    streams,
    watcher,
)
from .context import Job, Rank
from .seeds import seed

_measuring: Any = None


def serve(
    fds: list[int], stack_file: str, parent: int, after_jobs: Callable[[], None] = lambda: None
) -> NoReturn:
    """Makes this process a rank. `fds` are its control and watch sockets, stdout and stderr."""

    def serve_and_exit() -> NoReturn:
        code = 1
        try:
            procfs.signal_on_parent_death(signal.SIGKILL)
            if os.getppid() == parent:
                code = _serve(fds, stack_file)
                after_jobs()
        except EOFError:
            pass  # the supervisor has no more use for us
        except BaseException:
            traceback.print_exc()
        finally:
            exits.leave(code)

    stacks.as_rank(serve_and_exit)


def _serve(fds: list[int], stack_file: str) -> int:
    for fd in fds:
        os.set_inheritable(fd, False)
    procfs.own_file_offsets()
    control = Channel(fds[0])
    streams.connect(fds[2], fds[3])
    exits.leave_a_stack(stack_file)
    loading.belongs_to(os.path.dirname(stack_file))
    loading.use_for_multiprocessing()
    debugger.install()
    watcher.start(Channel(fds[1]), _last_words)
    message = control.receive()
    if isinstance(message, Connect):
        group.connect(message)
        control.send(Connected())
        message = control.receive()
    code = 1
    while isinstance(message, Start):
        rank = context.current = Rank(message, control, os.getpid(), call_log.write)
        finished = _run(rank)
        code = finished.exit_code
        # A kept rank may never get to its exit. If this fails, it will fail again there.
        if finished.reusable and errors.attempt("exit", _tidy).outcome != "passed":
            finished = dataclasses.replace(finished, reusable=False)
        rank.send(finished)
        # Not held back by the gate: a crash in an exit handler is news at once.
        handled = None if finished.reusable else errors.attempt("exit", exits.run_handlers)
        if handled and handled.outcome != "passed":
            rank.report(dataclasses.replace(handled, outcome="failed"))
            return code
        while not isinstance(message := control.receive(), Start | Release):
            pass  # a late answer to a question that we gave up on
    context.require("the exit").report(errors.attempt("exit", _close))
    return code


def _run(rank: Rank) -> Finished:
    global _measuring
    start = rank.start
    steps.apply_environment(start.process_env)
    notices.forward_to(rank.send_notice)
    call_log.begin(start)
    stray_errors.stop()
    imports.start_logging()
    jobs: list[Job] = []
    loaded = errors.attempt("setup", lambda: jobs.append(_load(rank)))
    # Only now, so that a test has the same time whether or not a template did its imports.
    rank.send(Started(kernels.unavailable if start.check else None))
    if loaded.outcome != "passed":
        rank.report(loaded)
        return Finished()
    handlers = exits.handler_count()
    seed(f"{start.seed}:{start.rank}")
    jitter.at_start()
    code = jobs[0].run(rank)
    if _measuring:
        rank.send(Covered(coverage.collect(_measuring)))
        _measuring.stop()
        _measuring = None
    reusable = rank.keeps_state or (
        start.reuse
        and group.is_as_opened()
        and exits.handler_count() == handlers
        and threading.active_count() == 1
        and not procfs.children()
    )
    _tell_imports(rank)
    has_group = reusable and not rank.keeps_state and bool(torch_private.open_groups())
    if has_group:
        group.renew()
    return Finished(code, reusable, has_group)


def _load(rank: Rank) -> Job:
    global _measuring
    start = rank.start
    steps.run_once(start.import_torch)
    import torch

    torch_private.forget_gpu_count()
    torch.set_num_threads(start.threads)
    if start.before_job:
        start.before_job()
    jitter.configure(start)
    if start.check or start.jitter is not None:
        kernels.attach()
    else:
        kernels.detach()
    if start.coverage:
        _measuring = coverage.start(start.coverage)
    if todo := [step for step in start.steps if not steps.is_done(step)]:
        reads = environment.RankReads().start()
        for step in todo:
            steps.run_once(step, seeded=True)
        reads.stop()
        if not reads.first:  # else the imports may have set variables for this rank
            steps.apply_environment(start.process_env)
    job: Job = pickle.loads(start.job)
    return job


def _last_words() -> Covered | None:
    if context.current:
        _tell_imports(context.current)
    return Covered(coverage.collect(_measuring)) if _measuring else None


def _tell_imports(rank: Rank) -> None:
    if imported := imports.log.take():
        rank.send(imported)


def _tidy() -> None:
    open_files.flush(close_compressed=False)
    stray_errors.collect_garbage()


def _close() -> None:
    stray_errors.collect_garbage()  # not before the gate: a group that it frees closes its sockets
    if context.require("the exit").start.reuse:
        open_files.flush(close_compressed=True)
    if "torch.distributed" in sys.modules:
        group.close()
