"""A rank's log of collectives: a file that the supervisor reads, written before each call."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from .. import _torch_private
from .._environment import is_library
from .._messages import LOG_UNKNOWN, Call, Start
from .._verdict.stacks import is_harness
from . import signatures
from .signatures import Operator

_KNOWN_CALLS = 4096  # bounds memory here and in the supervisor


@dataclass(frozen=True)
class _Group:
    group: Any
    name: str
    members: tuple[int, ...]
    mixed: bool  # one backend for each device type, each with its own order of calls


_fd: int | None = None
_place = (0, 1)
_groups: dict[int, _Group] = {}
_made: Counter[tuple[int, ...]] = Counter()
_known: dict[tuple[Any, ...], bytes] = {}
_lock = threading.RLock()


def begin(start: Start) -> None:
    global _fd, _place
    _known.clear()
    _place = start.rank, start.world_size
    end()
    if start.check:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        _fd = os.open(f"{start.directory}/calls-{start.rank}", flags, 0o600)


def end() -> None:
    global _fd
    with _lock:
        if _fd is not None:
            os.close(_fd)
        _fd = None


def write(line: str) -> None:
    with _lock:
        if _fd is not None:
            os.write(_fd, f"{line}\n".encode())


@functools.cache
def watch_groups() -> None:
    _torch_private.watch_groups(_added, _removed)


def _removed(group: Any) -> None:
    _groups.pop(id(group), None)


def _added(group: Any, ranks: dict[int, int]) -> None:
    import torch.distributed as dist

    # Members create groups in the same order, so this names a group alike on all of them.
    # torch's own names repeat after destroy_process_group().
    members = tuple(sorted(ranks, key=ranks.__getitem__))
    if not isinstance(group, dist.ProcessGroup) or not dist.is_initialized():
        return
    backend = str(dist.get_backend(group))
    if (dist.get_rank(), dist.get_world_size()) == _place and "fake" not in backend:
        _made[members] += 1
        name = f"{','.join(map(str, members))}#{_made[members]}"
        _groups[id(group)] = _Group(group, name, members, "nccl" in backend and "gloo" in backend)


def timeouts() -> tuple[tuple[str, float], ...]:
    found = ((info.name, _torch_private.group_timeout(info.group)) for info in [*_groups.values()])
    return tuple((name, seconds) for name, seconds in found if seconds is not None)


def member(members: Sequence[int], index: int | None) -> int | None:
    return members[index] if index is not None and 0 <= index < len(members) else index


def reduce_op(named: dict[str, Any]) -> str:
    if "reduce_op" not in named or not hasattr(named["reduce_op"], "op"):
        return ""
    number = named["reduce_op"].op()
    return signatures.REDUCE_OPS[number] if number < len(signatures.REDUCE_OPS) else str(number)


def log(
    operator: Operator, group: Any, arguments: Sequence[Any], named: dict[str, Any], data: list[Any]
) -> None:
    if _fd is None:
        return
    info = _groups.get(id(group))
    if info is None:
        if group.size() > 1:
            write(LOG_UNKNOWN)
        return
    on_gpu = signatures.tensors(arguments, 0)[:1] if info.mixed or "tag" in named else ()
    cuda = any(tensor.is_cuda for tensor in on_gpu or data[:1])
    all_to_all = operator.name.startswith("all_to_all")
    error = sys.exc_info()[1]
    # In the order of Call's fields, but for the timeout, which is slow to read.
    key = (
        info.name + ("/cuda" if cuda and info.mixed else ""),
        info.members,
        operator.name,
        signatures.dtype_name(data),
        signatures.shapes(signatures.tensors(arguments, operator.agreed)),
        reduce_op(named),
        member(info.members, named.get("root_rank")),
        member(info.members, named.get("dst", named.get("src"))),
        0 if cuda else named.get("tag", 0),  # NCCL ignores tags
        *(signatures.exchanged(arguments, len(info.members)) if all_to_all else ((), ())),
        not named.get("async_op", True),
        named.get("timeout", -1),
        *_caller(),
        "" if error is None else _brief(error),
    )
    with _lock:
        line = _known.get(key) or _define(key, group)
        if _fd is not None:
            os.write(_fd, line)


def _define(key: tuple[Any, ...], group: Any) -> bytes:
    if len(_known) == _KNOWN_CALLS:
        _known.clear()
    call = Call(*key)
    limits = [_torch_private.group_timeout(group), (call.timeout or -1) / 1000]
    timeout = min((limit for limit in limits if limit and limit > 0), default=None)
    fields = vars(dataclasses.replace(call, timeout=timeout))
    number = len(_known)
    _known[key] = f"{number}\n".encode()
    return f"={number} {json.dumps(list(fields.values()))}\n{number}\n".encode()


def _brief(error: BaseException) -> str:
    words = error.args[0] if error.args and isinstance(error.args[0], str) else ""
    return f"{type(error).__name__}: {words}".splitlines()[0][:120].rstrip(": ")


@functools.cache
def _owner(file: str) -> str:
    if is_harness(file):
        return "harness"
    package = file.split(os.sep)
    return "library" if is_library(file) or "torch" in package or "fsdp_lite" in package else "user"


def _caller() -> tuple[str, int, str]:
    """The user's line that led here, and the library function that it called."""
    frame: FrameType | None = sys._getframe(3)
    outermost = None
    via = ""
    while frame is not None:
        code = frame.f_code
        owner = _owner(code.co_filename)
        if owner == "user":
            return code.co_filename, frame.f_lineno, via
        if owner == "harness":
            if outermost and code.co_name in ("pytest_pyfunc_call", "call_fixture_func", "serve"):
                break  # the test itself is installed code
        else:
            outermost = frame
            if code.co_filename.endswith("parallel/distributed.py"):
                via = "DistributedDataParallel"
            elif via != "DistributedDataParallel" and code.co_name[0] not in "_<":
                via = via if "wrap" in code.co_name else code.co_name
        frame = frame.f_back
    return (outermost.f_code.co_filename, outermost.f_lineno, "") if outermost else ("", 0, "")
