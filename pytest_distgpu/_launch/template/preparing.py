"""Runs a loading step in a template, unless that would spoil it for forks."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from ..._core import environment, procfs
from ..._core.channel import readable
from ..._core.debug import log
from ..._core.messages import Prepare, Prepared
from ..._rank import exits, steps
from . import hazards


def prepare(request: Prepare, cancelled: int) -> Prepared:
    """`cancelled` is a descriptor that becomes readable if the supervisor goes away."""
    env = {**request.process_env.env, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    environment.apply(dataclasses.replace(request.process_env, env=env))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # so that tensor work on import starts no OpenMP pool
    if request.trial and (hazard := _trial(request, cancelled)):
        return Prepared(hazard)
    hazard = _attempt(request, None)
    exits.forget_inherited_handlers()
    return Prepared(hazard, spoiled=hazard is not None)


def _attempt(request: Prepare, on_read: Callable[[str], None] | None) -> str | None:
    reads = environment.RankReads(on_read)
    if request.watch_rank_reads:
        reads.start()
    try:
        steps.run_once(request.step)
    except BaseException as error:
        log.debug("loading %s raised", request.step.key, exc_info=True)
        return reads.first or f"loading raised {type(error).__name__}"
    finally:
        reads.stop()
    return reads.first or hazards.find()


def _trial(request: Prepare, cancelled: int) -> str | None:
    reader, writer = os.pipe()

    def answer(hazard: str | None) -> NoReturn:
        os.write(writer, b"." + (hazard or "").encode(errors="replace")[:500])
        os._exit(0)

    if (pid := hazards.fork()) == 0:
        try:
            procfs.signal_on_parent_death(signal.SIGKILL)
            os.setpgid(0, 0)
            # Stop at the first read: with a made-up rank, the code might wait for peers.
            answer(_attempt(request, answer))
        finally:
            os._exit(1)
    os.close(writer)
    said = os.read(reader, 512) if reader in readable([reader, cancelled], request.timeout) else b""
    os.close(reader)
    for end in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            end(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return (said[1:].decode(errors="replace") or None) if said else "loading crashed or hung"
