"""A process's environment, torchrun's variables, and noticing code that reads those."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class ProcessEnv:
    """What a process passes on to those that it starts."""

    env: dict[str, str]
    cwd: str
    sys_path: tuple[str, ...]


@dataclass(frozen=True)
class StoreAddress:
    """A TCPStore, which ranks on several machines use in place of a file."""

    host: str
    port: int
    prefix: str


@dataclass(frozen=True)
class Layout:
    """Where one node's ranks stand in the world."""

    first_rank: int
    ranks: int
    node: int = 0
    nodes: int = 1
    master_addr: str = "127.0.0.1"
    master_port: int | None = None
    store: StoreAddress | None = None


def current() -> ProcessEnv:
    try:
        cwd = os.getcwd()
    except FileNotFoundError:  # an earlier test removed it
        cwd = os.sep
    return ProcessEnv(dict(os.environ), cwd, tuple(map(str, sys.path)))


def apply(process_env: ProcessEnv) -> None:
    old = dict(os.environ)
    for name in old.keys() - process_env.env.keys():
        del os.environ[name]
    os.environ.update({k: v for k, v in process_env.env.items() if old.get(k) != v})
    if old.get("TMPDIR") != process_env.env.get("TMPDIR"):
        tempfile.tempdir = None  # it has remembered the old one
    os.chdir(process_env.cwd)
    sys.path[:] = process_env.sys_path


def torchrun_variables(local_rank: int, world_size: int, layout: Layout) -> dict[str, str]:
    rank = layout.first_rank + local_rank
    values = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "ROLE_RANK": rank,
        "GROUP_RANK": layout.node,
        "NODE_RANK": layout.node,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": layout.ranks,
        "ROLE_WORLD_SIZE": world_size,
        "GROUP_WORLD_SIZE": layout.nodes,
        "ROLE_NAME": "default",
        "MASTER_ADDR": layout.master_addr,
        "MASTER_PORT": layout.master_port,
        "TORCHELASTIC_RUN_ID": f"distgpu-{layout.master_port}",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {name: str(value) for name, value in values.items()}


def is_library(file: str) -> bool:
    """Installed code, the standard library or this package, as opposed to the user's own."""
    return file.startswith((*_LIBRARIES, _PACKAGE, "<frozen")) or "site-packages" in file


_RANK_VARIABLES = frozenset(torchrun_variables(0, 1, Layout(0, 1)))
_watches: list[RankReads] = []


class RankReads:
    """Notices reads of torchrun's variables: a fork would keep the value that was read."""

    def __init__(self, on_read: Callable[[str], None] | None = None) -> None:
        self.first: str | None = None
        self._on_read = on_read

    def start(self) -> RankReads:
        # Changing the class, unlike replacing the object, reaches `from os import environ`.
        if type(os.environ) is os._Environ:
            os.environ.__class__ = _WatchedEnviron
        _watches.append(self)
        return self

    def stop(self) -> None:
        if self in _watches:
            _watches.remove(self)
        if not _watches and type(os.environ) is _WatchedEnviron:
            os.environ.__class__ = os._Environ  # type: ignore[assignment]

    def _saw(self, what: str) -> None:
        self.first = self.first or what
        if self._on_read:
            self._on_read(what)


def may_have_read(modules: Iterable[str], packages: Collection[str]) -> str | None:
    """Modules that were imported before we could watch are judged by their source.

    Of installed code, only `packages` count.
    """
    names = "|".join(_RANK_VARIABLES)
    quoted = re.compile(f"[\"']({names})[\"']".encode())
    for name in modules:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
        if not file.endswith(".py") or file.startswith(_PACKAGE) or name == "__main__":
            continue
        if name.partition(".")[0] in packages or not is_library(file):
            with contextlib.suppress(OSError), open(file, "rb") as source:
                if found := quoted.search(source.read()):
                    return f"{os.path.basename(file)} may have read {found[1].decode()} on import"
    return None


class _WatchedEnviron(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, key: str) -> str:
        # Going through the whole environment reads each variable that is set: __iter__ judges that.
        site = _reader() if key in _RANK_VARIABLES else None
        if site and site not in _iterations and not site[0].startswith(_PACKAGE):
            _tell(site[0], key)
        return super().__getitem__(key)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[str]:
        if site := _reader():
            _iterations.add(site)
            # A copy can be asked for RANK later. Libraries copy for subprocesses all the time.
            if not is_library(site[0]):
                _tell(site[0], "the whole environment")
        return super().__iter__()


_Site = tuple[str, int, int]  # a file, the first line of a function, and an instruction in it
_iterations: set[_Site] = set()


def _reader() -> _Site | None:
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") in ("os", "collections.abc", __name__):
        if frame.f_globals["__name__"] == __name__:
            return None
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti) if frame else None


def _tell(file: str, what: str) -> None:
    for watch in _watches:
        watch._saw(f"{os.path.basename(file)} reads {what} on import")
