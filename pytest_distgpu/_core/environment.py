"""A process's environment, torchrun's variables, and noticing code that reads those."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

PACKAGES = re.compile("(site|dist)-packages/")  # Debian's Python has the second
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
OWN_MODULES = ("pytest_distgpu.", "_distgpu_private.", "_distgpu_autoload")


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
class NodeLayout:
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
    return ProcessEnv(_variables(), cwd, tuple(map(str, sys.path)))


def _variables() -> dict[str, str]:
    """`dict(os.environ)`, without its four calls of Python code for each variable."""
    raw: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
    codec = sys.getfilesystemencoding(), "surrogateescape"
    return {name.decode(*codec): value.decode(*codec) for name, value in raw.items()}


def apply(process_env: ProcessEnv) -> None:
    old = _variables()
    for name in old.keys() - process_env.env.keys():
        del os.environ[name]
    for name, value in process_env.env.items() - old.items():
        os.environ[name] = value
    if old.get("TMPDIR") != process_env.env.get("TMPDIR"):
        tempfile.tempdir = None  # it has remembered the old one
    os.chdir(process_env.cwd)
    sys.path[:] = process_env.sys_path


def set_variables(variables: Mapping[str, str | None]) -> dict[str, str | None]:
    """Sets variables, or with None removes them. Returns the values that they had."""
    before = {name: os.environ.get(name) for name in variables}
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return before


def torchrun_variables(local_rank: int, world_size: int, layout: NodeLayout) -> dict[str, str]:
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
    if file.startswith((*_LIBRARIES, _PACKAGE, "<frozen")) or PACKAGES.search(file):
        return True
    return file.startswith(_installed_with_torch(file_of("torch")))


@functools.cache
def _installed_with_torch(torch_file: str) -> tuple[str, ...]:
    """The folders of torch and its dependencies, which need not lie in any site-packages."""
    if not torch_file:
        return ()
    package = os.path.dirname(torch_file)
    parent = os.path.dirname(package)
    with contextlib.suppress(OSError):
        if any(re.fullmatch(r"torch-.*\.dist-info", name) for name in os.listdir(parent)):
            return (parent + os.sep,)  # as after `pip install --target`
    return (package + os.sep,)  # as in a checkout of torch


RANK_VARIABLES = frozenset(torchrun_variables(0, 1, NodeLayout(0, 1)))
# No two tests share a value of these, so no template can stand for one.
PER_TEST_VARIABLES = frozenset({"MASTER_PORT", "TORCHELASTIC_RUN_ID"})
_WHOLE = "the whole environment"


@dataclass(frozen=True)
class Read:
    """One read of a variable by code that is being imported."""

    reader: str
    variable: str
    by_a_library: bool

    @property
    def tells_the_rank(self) -> bool:
        """Whether the value is the same for this rank in other tests, and only for some ranks."""
        return self.variable in RANK_VARIABLES - PER_TEST_VARIABLES

    def __str__(self) -> str:
        return f"{self.reader} reads {self.variable} on import"


# The modules whose import has been seen to read the rank, in any process of the run.
rank_readers: dict[str, Read] = {}
_watches: list[RankReads] = []


class RankReads:
    """Notices reads of torchrun's variables: a fork would keep the value that was read."""

    def __init__(self, on_read: Callable[[Read], None] | None = None) -> None:
        self.first: str | None = None
        self.read: set[str] = set()  # the names of all variables that were read, ours or not
        self.written: set[str] = set()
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

    __enter__ = start

    def __exit__(self, *error: object) -> None:
        self.stop()

    def _saw(self, read: Read) -> None:
        self.first = self.first or str(read)
        if self._on_read:
            self._on_read(read)


def being_imported(among: Iterable[str] = sys.modules) -> list[str]:
    """The modules whose import has begun and not ended."""
    specs = ((name, _attributes(sys.modules.get(name)).get("__spec__")) for name in [*among])
    return [name for name, spec in specs if getattr(spec, "_initializing", False)]


def file_of(name: str) -> str:
    """The file of an imported module, or "" if it has none."""
    return str(_attributes(sys.modules.get(name)).get("__file__") or "")


def is_installed(name: str) -> bool:
    """Whether an imported module is a library's."""
    return is_library(file_of(name))


def _attributes(module: object) -> dict[str, Any]:
    # Some modules load more, or raise, when they are asked for any attribute.
    try:
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def name_of_code(frame: FrameType) -> str:
    """What a user would call the code that a frame runs: its package if installed, or its file."""
    file = frame.f_code.co_filename
    if is_library(file) or file.endswith("__init__.py"):
        return str(frame.f_globals.get("__name__")).partition(".")[0]
    return os.path.basename(file)


class _WatchedEnviron(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, key: str) -> str:
        # Going through the whole environment reads each variable that is set: __iter__ judges that.
        frame = _reader()
        if frame and _site(frame) not in _iterations:
            _tell(frame, key)
        return super().__getitem__(key)  # type: ignore[no-any-return]

    def __setitem__(self, key: str, value: str) -> None:
        super().__setitem__(key, value)
        for watch in _watches:
            watch.written.add(key)

    def __delitem__(self, key: str) -> None:
        super().__delitem__(key)
        for watch in _watches:
            watch.written.add(key)

    def __iter__(self) -> Iterator[str]:
        if frame := _reader():
            _iterations.add(_site(frame))
            # A copy can be asked for RANK later. Libraries copy for subprocesses all the time.
            if not is_library(frame.f_code.co_filename):
                _tell(frame, _WHOLE)
        return super().__iter__()


_Site = tuple[str, int, int]  # a file, the first line of a function, and an instruction in it
_iterations: set[_Site] = set()


def _site(frame: FrameType) -> _Site:
    return frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti


def _reader() -> FrameType | None:
    """The frame that is using the environment, unless it is the harness's."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    ours = frame and str(frame.f_globals.get("__name__")).startswith(OWN_MODULES)
    return None if ours else frame


def _tell(frame: FrameType, variable: str) -> None:
    for watch in _watches:
        watch.read.add(variable)
    if variable in RANK_VARIABLES or variable == _WHOLE:
        read = Read(name_of_code(frame), variable, is_library(frame.f_code.co_filename))
        for name in being_imported() if read.tells_the_rank else ():
            if "@pytest_ar" not in _attributes(sys.modules[name]):  # such files share names
                rank_readers.setdefault(name, read)
        for watch in _watches:
            watch._saw(read)
