"""Builds `csrc/` against the installed torch, once, and keeps the result in the user's cache."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import torch

from .._core.errors import BadInput

_SOURCES = Path(__file__).with_name("csrc")
_TORCH = Path(torch.__file__).parent
_OLDEST, _NEWEST = (2, 11), (2, 14)
_SHOWN_LINES = 25  # of a compiler's errors


def library() -> Path:
    """The path of the built device. Raises BadInput if it cannot be built."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST:
        raise BadInput(f"simulated GPUs cannot run on torch {torch.__version__}: {_versions()}")
    path = _cache() / f"device-{_digest()}.so"
    if not path.exists():
        import filelock  # here, since it is slow to import, and every child process comes by

        # The lock ends with its process, so a killed build holds nobody up.
        with filelock.FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _build(path)
    return path


def _versions() -> str:
    return "use torch {}.{} to {}.{}".format(*_OLDEST, *_NEWEST)


def _flags() -> list[str]:
    position = "PyFrame_GetLasti" if sys.version_info >= (3, 11) else "PyFrame_GetLineNumber"
    return [
        *("-std=c++20", "-O1", "-fPIC", "-shared", "-fvisibility=hidden"),
        *("-DNDEBUG", "-DAT_PER_OPERATOR_HEADERS", f"-DFRAME_POSITION={position}"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]


def _digest() -> str:
    """Names one build of torch, and the source and flags that are built against it."""
    build = torch.__version__, torch.version.git_version, os.uname().machine, _flags()
    digest = hashlib.sha256(repr(build).encode())
    # conda's builds of one version differ only in their libraries.
    digest.update(str((_TORCH / "lib/libtorch_python.so").stat().st_size).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _cache() -> Path:
    """The cache directory. What is in it gets loaded, so nobody else may be able to write there."""
    top = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(top, "pytest-distgpu").absolute()
    fix = "Set XDG_CACHE_HOME to a directory of your own."
    try:
        cache.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"simulated GPUs cannot make their cache: {error}. {fix}") from None
    found = cache.stat()
    if found.st_uid != os.geteuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise BadInput(
            f"simulated GPUs load code from {cache}, which other users can write to. "
            f"Remove that directory. Or: {fix}"
        )
    return cache


def _build(path: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(compiler[0]):
        raise BadInput(
            f"simulated GPUs need a C++ compiler for their first run, and {compiler[0]!r} was not "
            "found. Install one with `apt-get install g++`, `dnf install gcc-c++` or "
            "`conda install -c conda-forge cxx-compiler`, or set CXX."
        )
    print(
        f"distgpu: building simulated GPUs for torch {torch.__version__}, once (about 20 s)",
        file=sys.stderr,
        flush=True,
    )
    for leftover in path.parent.glob(f"{path.stem}.*.partial"):
        leftover.unlink()
    # A compiler can outlive a killed build, so each writes to a name of its own.
    partial = path.with_suffix(f".{os.getpid()}.partial")
    # A wheel has headers and libraries inside the package, and conda at the top of its environment.
    places = []
    for top in _TORCH, _TORCH.parents[min(3, len(_TORCH.parents) - 1)]:
        places += [
            "-isystem",
            f"{top}/include",
            "-isystem",
            f"{top}/include/torch/csrc/api/include",
        ]
        places += [f"-L{top}/lib"]
    source = str(_SOURCES / "device.cpp")
    command = [*compiler, *_flags(), *places, source, "-lc10", "-ltorch_cpu", "-o", str(partial)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = "\n".join(done.stderr.splitlines()[:_SHOWN_LINES])
        raise BadInput(
            f"simulated GPUs could not be built for torch {torch.__version__}. They need "
            f"torch's headers and a compiler for C++20, such as g++ 11. Also, {_versions()}.\n"
            f"{shlex.join(command)}\n{errors}"
        )
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.chmod(0o500)
    partial.replace(path)
