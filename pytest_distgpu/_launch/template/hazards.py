"""Whether a fork of this process would make a sound rank."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import traceback
import warnings
from types import FrameType

from ..._core import limits, procfs
from ..devices import hardware

# A thread that runs nothing but one of these packages holds no lock that a rank needs.
_HARMLESS = {"execnet", "pytest_rerunfailures", "pytest_timeout", "tqdm"}
_CUDA_NOT_INITIALIZED = 3


def fork() -> int:
    with warnings.catch_warnings():
        # Python warns of any thread; find() knows which ones matter.
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            return os.fork()
        except OSError as error:
            raise OSError(error.errno, f"{limits.NO_FORK}: {error.strerror}") from None


def find() -> str | None:
    """Why a fork is unsafe, if it is."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return "a process group is open"
    if hardware.current.uses_driver and _cuda_touched():
        return "the CUDA driver is in use"
    return _python_thread() or _native_threads()


def _cuda_touched() -> bool:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return True
    if torch and torch.version.hip:
        return any("/dev/kfd" in path for path in procfs.open_files().values())
    # torch.cuda.is_available() initialises the driver, and torch keeps no note of that.
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)
    return False


def _python_thread() -> str | None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        if ident != threading.get_ident() and not is_harmless(frame):
            return f"thread {names.get(ident, ident)!r} is running"
    return None


def is_harmless(top: FrameType) -> bool:
    """Whether a thread's stack holds only the standard library and packages that we know."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(top))
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    return bool(packages) and packages <= _HARMLESS


def _native_threads() -> str | None:
    def names() -> list[str]:
        tasks = [task for task in procfs.threads() if not task.name.startswith("jemalloc")]
        if len(tasks) <= len(sys._current_frames()):
            return []
        pythons = {thread.native_id for thread in threading.enumerate()}
        return sorted({task.name for task in tasks if task.id not in pythons})

    if not names():
        return None
    # Libraries that are ready for a fork, such as OpenBLAS, stop their threads at one.
    if (pid := fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    if not (left := names()):
        return None
    return f"native threads, such as OpenMP's, are running: {', '.join(map(repr, left))}"
