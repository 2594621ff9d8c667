"""A rank's log of collectives: a file that the supervisor reads, written before each call."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from io import FileIO
from types import FrameType
from typing import Any

from .._core import torch_private
from .._core.messages import Start
from . import call_sites, jitter, signatures
from .log_format import LOG_ENDED, LOG_UNKNOWN, ON_GPU, Call
from .signatures import Operator

_KNOWN_CALLS = 4096  # bounds memory here and in the supervisor


@dataclass(frozen=True)
class _Group:
    group: Any
    name: str
    members: tuple[int, ...]
    gpu_apart: bool  # GPU tensors go to a backend of their own, with its own order of calls


test_timeout = math.inf
# Not os.write() and json.dumps(), which a test may replace with mocks.
_file: FileIO | None = None
_to_json = json.JSONEncoder().encode
_place = (0, 1)
_groups: dict[int, _Group] = {}
_worlds = 0
_made: Counter[tuple[int, ...]] = Counter()
_known: dict[tuple[Any, ...], bytes] = {}
_lock = threading.RLock()


def begin(start: Start) -> None:
    global _file, _place, test_timeout
    _known.clear()
    _place, test_timeout = (start.rank, start.world_size), start.timeout
    end()
    if start.check:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        _file = FileIO(os.open(f"{start.directory}/calls-{start.rank}", flags, 0o600), "w")


def end() -> None:
    global _file
    with _lock:
        if _file is not None:
            _file.close()
        _file = None


def _in_child() -> None:
    """A rank's child is no rank, whatever groups it opens."""
    global _lock
    _lock = threading.RLock()
    end()


os.register_at_fork(after_in_child=_in_child)


def write(line: str) -> None:
    with _lock:
        if _file is not None:
            _file.write(f"{line}\n".encode())


@functools.cache
def watch_groups() -> None:
    torch_private.watch_groups(_added, _removed)


def _removed(group: Any) -> None:
    _groups.pop(id(group), None)


def _added(group: Any, ranks: dict[int, int]) -> None:
    # A group that torch knows only in part is left unnamed, and so unchecked.
    with contextlib.suppress(AssertionError, KeyError, TypeError, ValueError):
        _name(group, ranks)


def _name(group: Any, ranks: dict[int, int]) -> None:
    global _worlds
    import torch.distributed as dist

    if not isinstance(group, dist.ProcessGroup) or not dist.is_initialized():
        return
    config = str(dist.get_backend_config(group))
    if dist.get_world_size() != _place[1] or "fake" in config:
        return
    if group is dist.group.WORLD:
        _worlds += 1
        _made.clear()
    if dist.get_rank() == _place[0]:
        # Members create groups in the same order, so this names a group alike on all of them.
        # torch's own names repeat after destroy_process_group().
        members = tuple(sorted(ranks, key=ranks.__getitem__))
        _made[members] += 1
        name = f"{_worlds}:{','.join(map(str, members))}#{_made[members]}"
        apart = any(not pair.endswith(":gloo") for pair in config.split(","))
        _groups[id(group)] = _Group(group, name, members, apart)
    jitter.around_call()  # connecting lined the ranks up


def timeouts() -> tuple[tuple[str, float], ...]:
    found = ((info.name, torch_private.group_timeout(info.group)) for info in [*_groups.values()])
    return tuple((name, seconds) for name, seconds in found if seconds is not None)


def log(operator: Operator, group: Any, arguments: Sequence[Any], caller: FrameType | None) -> None:
    if _file is None:
        return
    info = _groups.get(id(group))
    if info is None:
        if group.size() > 1:
            write(LOG_UNKNOWN)
        return
    try:
        site, inside = call_sites.find(caller)
        error = sys.exc_info()[1]
        # Most calls repeat an earlier one, so the key is what is quickest to read.
        key = (
            info.name,
            operator.key(arguments),
            site and (site.f_code.co_filename, site.f_lineno),
            inside[-1].f_code.co_name if inside else "",
            "" if error is None else _brief(error),
        )
        with _lock:
            line = _known.get(key)
            if line is None:
                via = call_sites.entry_point(inside, operator.name)
                line = _define(key, _call(operator, info, arguments, site, via, key[-1]))
            if _file is not None:
                _file.write(line)
    except Exception:
        # The call is for the backend to accept or refuse. Without it the log is out of step.
        write(f"{LOG_UNKNOWN}\n{LOG_ENDED}")


def _call(
    operator: Operator,
    info: _Group,
    arguments: Sequence[Any],
    site: FrameType | None,
    via: str,
    handling: str,
) -> Call:
    named = operator.named(arguments)
    on_gpu = info.gpu_apart and not operator.any_tensor(arguments).is_cpu
    limits = [torch_private.group_timeout(info.group) or 0, named.get("timeout", 0) / 1000]
    sends, receives = operator.exchanged(arguments, len(info.members))
    return Call(
        group=info.name + ON_GPU * on_gpu,
        members=info.members,
        op=operator.name,
        dtype=signatures.dtype_name(signatures.tensors(arguments, operator.data)),
        shapes=signatures.shapes(signatures.tensors(arguments, operator.agreed)),
        reduce_op=signatures.reduce_op(named),
        root=signatures.root(named, info.members),
        peer=signatures.peer(named, info.members),
        tag=0 if on_gpu else named.get("tag", 0),  # NCCL ignores tags
        sends=sends,
        receives=receives,
        blocking=not named.get("async_op", True) or via in signatures.BLOCKING,
        timeout=min((limit for limit in limits if limit > 0), default=None),
        file=site.f_code.co_filename if site else "",
        line=(site.f_lineno or 0) if site else 0,
        via=via,
        handling=handling,
    )


def _define(key: tuple[Any, ...], call: Call) -> bytes:
    if len(_known) == _KNOWN_CALLS:
        _known.clear()
    number = len(_known)
    text = f"={number} {_to_json(list(vars(call).values()))}\n{number}\n".encode()
    _known[key] = f"{number}\n".encode()
    return text


def _brief(error: BaseException) -> str:
    words = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    return f"{type(error).__name__}: {words}".splitlines()[0][:120].rstrip(": ")
