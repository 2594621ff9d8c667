"""Stops a process at its file system calls, until another process lets each go on.

Python's audit hooks miss what C++ and Rust write, as `torch.save` and safetensors do, and inotify
tells of a change only when more may have followed. So this uses the kernel's own hook, which is
described in seccomp_unotify(2). It needs no privilege, and covers every thread and child process.

The structures and constants are those of linux/seccomp.h, linux/filter.h and linux/audit.h.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import fcntl
import mmap
import os
import struct
import sys
from collections.abc import Collection
from typing import NamedTuple

from .._core.errors import BadInput


class Effect(enum.Enum):
    """What a system call may do to files."""

    READ = enum.auto()
    WRITE = enum.auto()
    OTHER = enum.auto()  # creates, removes, renames or resizes


class _Syscall(NamedTuple):
    x86_64: int  # its number in asm/unistd_64.h
    aarch64: int | None  # in asm-generic/unistd.h
    effect: Effect
    descriptor: int | None = None  # the argument that has the file, unless it takes a path
    only_if: tuple[int, int] | None = None  # an argument, and bits of which one must be set
    unless: tuple[int, int] | None = None  # an argument, and bits of which none may be set


_CHANGING = os.O_CREAT | os.O_TRUNC
_SYSCALLS = {
    "open": _Syscall(2, None, Effect.OTHER, only_if=(1, _CHANGING)),
    "openat": _Syscall(257, 56, Effect.OTHER, only_if=(2, _CHANGING)),
    "openat2": _Syscall(437, 437, Effect.OTHER),
    "creat": _Syscall(85, None, Effect.OTHER),
    "mkdir": _Syscall(83, None, Effect.OTHER),
    "mkdirat": _Syscall(258, 34, Effect.OTHER),
    "link": _Syscall(86, None, Effect.OTHER),
    "linkat": _Syscall(265, 37, Effect.OTHER),
    "symlink": _Syscall(88, None, Effect.OTHER),
    "symlinkat": _Syscall(266, 36, Effect.OTHER),
    "rename": _Syscall(82, None, Effect.OTHER),
    "renameat": _Syscall(264, 38, Effect.OTHER),
    "renameat2": _Syscall(316, 276, Effect.OTHER),
    "rmdir": _Syscall(84, None, Effect.OTHER),
    "unlink": _Syscall(87, None, Effect.OTHER),
    "unlinkat": _Syscall(263, 35, Effect.OTHER),
    "truncate": _Syscall(76, 45, Effect.OTHER),
    "ftruncate": _Syscall(77, 46, Effect.OTHER, 0),
    "fallocate": _Syscall(285, 47, Effect.OTHER, 0),
    "write": _Syscall(1, 64, Effect.WRITE, 0),
    "writev": _Syscall(20, 66, Effect.WRITE, 0),
    "pwrite64": _Syscall(18, 68, Effect.WRITE, 0),
    "pwritev": _Syscall(296, 70, Effect.WRITE, 0),
    "pwritev2": _Syscall(328, 287, Effect.WRITE, 0),
    "sendfile": _Syscall(40, 71, Effect.WRITE, 0),
    "splice": _Syscall(275, 76, Effect.WRITE, 2),
    "copy_file_range": _Syscall(326, 285, Effect.WRITE, 2),
    "read": _Syscall(0, 63, Effect.READ, 0),
    "readv": _Syscall(19, 65, Effect.READ, 0),
    "pread64": _Syscall(17, 67, Effect.READ, 0),
    "preadv": _Syscall(295, 69, Effect.READ, 0),
    "preadv2": _Syscall(327, 286, Effect.READ, 0),
    "mmap": _Syscall(9, 222, Effect.READ, 4, unless=(3, mmap.MAP_ANONYMOUS)),
}


class _Architecture(NamedTuple):
    audit: int
    seccomp: int
    tkill: int


_MACHINE = os.uname().machine
_ARCHITECTURES = {
    "x86_64": _Architecture(0xC000003E, seccomp=317, tkill=200),
    "aarch64": _Architecture(0xC00000B7, seccomp=277, tkill=130),
}
_BY_NUMBER: dict[int | None, _Syscall] = {
    getattr(call, _MACHINE, None): call for call in _SYSCALLS.values()
}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16  # in struct seccomp_data
_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_TSYNC, _NEW_LISTENER, _TSYNC_ESRCH = 1, 8, 16
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_INSTRUCTION = struct.Struct("HBBI")  # operation, jump if true, jump if false, operand
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_RESPONSE = struct.Struct("QqiI")
_NEEDS = "assert_resumes needs Linux 5.7 or later on x86-64 or ARM64, to see a job's file changes"

_libc = ctypes.CDLL(None, use_errno=True)


class StoppedCall(NamedTuple):
    """A system call that has not begun, and whose thread waits for `proceed`."""

    listener: int
    id: int
    thread: int
    effect: Effect
    descriptor: int | None  # None if the call takes a path

    def proceed(self) -> None:
        # It is gone if its thread was killed, or took a signal and will make the call again.
        with contextlib.suppress(FileNotFoundError):
            fcntl.ioctl(self.listener, _SEND, _RESPONSE.pack(self.id, 0, 0, _CONTINUE))


def require_support() -> None:
    if sys.platform != "linux" or _MACHINE not in _ARCHITECTURES:
        raise BadInput(f"{_NEEDS}: run this test in a Linux container or virtual machine")


def stop_at(effects: Collection[Effect], exempt: int) -> int:
    """Makes this process stop at each call with one of the effects, for the rest of its life.

    Calls on the descriptor `exempt` do not stop. Returns the listener, for `receive`.
    """
    code = b"".join(_INSTRUCTION.pack(*line) for line in _program(effects, exempt))
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // _INSTRUCTION.size, ctypes.addressof(buffer))
    _libc.prctl(*map(ctypes.c_ulong, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    flags = _TSYNC | _TSYNC_ESRCH | _NEW_LISTENER
    arguments = map(ctypes.c_long, (_ARCHITECTURES[_MACHINE].seccomp, _SET_MODE_FILTER, flags))
    listener: int = _libc.syscall(*arguments, program)
    if listener < 0:
        raise OSError(
            f"{_NEEDS}, and this kernel or sandbox refused a seccomp listener "
            f"({os.strerror(ctypes.get_errno())}): run this test on another machine"
        )
    return listener


def _program(effects: Collection[Effect], exempt: int) -> list[tuple[int, int, int, int]]:
    """Returns the filter, in classic BPF. A jump counts the instructions that it skips."""
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)

    def load(argument: int) -> tuple[int, int, int, int]:
        return _LOAD, 0, 0, _ARGUMENTS_AT + 8 * argument  # its low half

    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_IF_EQUAL, 1, 0, _ARCHITECTURES[_MACHINE].audit),
        allow,
        (_LOAD, 0, 0, _NUMBER_AT),
    ]
    for number, call in _BY_NUMBER.items():
        if number is None or call.effect not in effects:
            continue
        body = []
        if call.descriptor is not None:
            body += [load(call.descriptor), (_IF_EQUAL, 0, 1, exempt), allow]
        if call.only_if:
            body += [load(call.only_if[0]), (_IF_ANY_BIT, 1, 0, call.only_if[1]), allow]
        if call.unless:
            body += [load(call.unless[0]), (_IF_ANY_BIT, 0, 1, call.unless[1]), allow]
        program += [(_IF_EQUAL, 0, len(body) + 1, number), *body, notify]
    return [*program, allow]


def receive(listener: int) -> StoppedCall | None:
    """Takes the next call from a listener that is readable. Returns None if it was withdrawn."""
    buffer = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, buffer)
    except FileNotFoundError:
        return None
    id_, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
    call = _BY_NUMBER[number]
    descriptor = None
    if call.descriptor is not None:
        descriptor = arguments[call.descriptor] & 0xFFFFFFFF
    return StoppedCall(listener, id_, thread, call.effect, descriptor)


def signal_thread(thread: int, number: int) -> None:
    """Sends a signal to one thread of another process, which `os` has no function for."""
    _libc.syscall(*map(ctypes.c_long, (_ARCHITECTURES[_MACHINE].tkill, thread, number)))
