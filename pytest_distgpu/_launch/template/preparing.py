"""Runs a loading step in a template, unless that would spoil it for forks."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import signal
import socket
import sys
from collections.abc import Iterator

from ..._core import environment, procfs, torch_private
from ..._core.channel import Channel, readable
from ..._core.debug import log
from ..._core.messages import Hazard, Prepare, Prepared
from ..._rank import open_files, steps
from . import hazards
from .import_watch import ImportWatch

_SELDOM = 50_021  # new objects; a number that no program would choose


def prepare(request: Prepare, cancelled: int) -> Prepared:
    """Runs the request's step in this template, and says what came of it.

    `cancelled` is a descriptor that becomes readable if the supervisor goes away.
    """
    env = {**request.process_env.env, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    steps.apply_environment(dataclasses.replace(request.process_env, env=env))
    environment.rank_readers.update(request.rank_readers)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # so that tensor work on import starts no OpenMP pool
    if request.trial and (tried := _trial(request, cancelled)).hazard:
        return dataclasses.replace(tried, spoiled=False)
    prepared = _attempt(request)
    open_files.before_fork()
    return prepared


def _attempt(request: Prepare) -> Prepared:
    watch, before, raised = ImportWatch(request.rank_reads), set(sys.modules), None
    try:
        with torch_private.gpus_counted_as(request.gpus), watch.watching(), _seldom_collecting():
            steps.run_once(request.step, seeded=request.seeded)
    except BaseException as error:
        log.debug("loading %s raised", request.step.key, exc_info=True)
        raised = f"loading raised {type(error).__name__}"
    hazard = watch.hazard
    if not hazard and (why := raised or hazards.find()):
        hazard = Hazard(why)
    # The pytest process has the variables that other steps set, and passes them on.
    if watch.variables.first or isinstance(request.step, steps.ImportLibrary):
        steps.keep_variables(watch.variables.written)
    return Prepared(
        hazard,
        spoiled=hazard is not None,
        imported=tuple(sys.modules.keys() - before),
        read=frozenset(watch.variables.read),
        rank_readers=environment.rank_readers,
    )


@contextlib.contextmanager
def _seldom_collecting() -> Iterator[None]:
    """An import makes little garbage, and searching for it takes a tenth of the time."""
    usual = gc.get_threshold()[0]
    gc.set_threshold(_SELDOM)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _SELDOM:  # else the step has set its own
            gc.set_threshold(usual)


def _trial(request: Prepare, cancelled: int) -> Prepared:
    ours, theirs = map(Channel, socket.socketpair())
    if (pid := hazards.fork()) == 0:
        try:
            procfs.signal_on_parent_death(signal.SIGKILL)
            os.setpgid(0, 0)
            theirs.send(_attempt(request))
        finally:
            os._exit(0)
    theirs.close()
    answer = None
    if ours.fileno() in readable([ours.fileno(), cancelled], request.timeout):
        with contextlib.suppress(EOFError):
            answer = ours.receive(request.timeout)
    ours.close()
    for end in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            end(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return answer if isinstance(answer, Prepared) else Prepared(Hazard("loading crashed or hung"))
