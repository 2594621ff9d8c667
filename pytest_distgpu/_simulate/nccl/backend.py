"""`ProcessGroupNCCL`, with the arguments, constants and checks of the class in torch's init.cpp."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch

from ..._check import c10d_private
from .. import gpus
from ..unsupported import skipping

DEFAULT_TIMEOUT = timedelta(minutes=10)

_c10d: Any = torch._C._distributed_c10d
_UNDEFINED = -(1 << 31)  # NCCL_CONFIG_UNDEF_INT
_uids = itertools.count()
# Those that the constructor in ProcessGroupNCCL.cpp reads with getCvarBool() of Utils.hpp.
_FLAGS = (
    *("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT", "TORCH_NCCL_NAN_CHECK"),
    *("TORCH_NCCL_DESYNC_DEBUG", "TORCH_NCCL_ENABLE_TIMING", "TORCH_NCCL_AVOID_RECORD_STREAMS"),
)
_FLAG_VALUES = ("y", "yes", "1", "t", "true", "n", "no", "0", "f", "false")


@dataclass
class NCCLConfig:
    """NCCL's tuning, which changes nothing here."""

    blocking: int = _UNDEFINED
    cga_cluster_size: int = _UNDEFINED
    collnet_enable: int = _UNDEFINED
    cta_policy: int = _UNDEFINED
    max_ctas: int = _UNDEFINED
    min_ctas: int = _UNDEFINED
    net_name: str | None = None
    nvls_ctas: int = _UNDEFINED
    split_share: int = _UNDEFINED
    traffic_class: int = _UNDEFINED

    unsafe_get_ptr = skipping("a pointer into NCCL")


@dataclass
class Options:
    """Of these, only the timeout has an effect."""

    is_high_priority_stream: bool = False
    config: NCCLConfig = field(default_factory=NCCLConfig, init=False)
    global_ranks_in_group: list[int] = field(default_factory=list, init=False)
    _timeout: timedelta = field(default=DEFAULT_TIMEOUT, init=False)

    backend = "nccl"
    group_name = ""
    split_from = None
    split_color = -2

    def __deepcopy__(self, memo: object) -> Options:
        copied = copy.copy(self)  # `split_from` is a backend
        copied.config = copy.copy(self.config)
        return copied


class ProcessGroupNCCL(_c10d.ProcessGroupGloo):  # type: ignore[misc]
    """A gloo backend that answers to NCCL's name."""

    NCCLConfig, Options = NCCLConfig, Options
    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    supports_coalescing = supports_splitting = True
    bound_device_id: torch.device | None = None

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        options: Any = None,
        *,
        timeout: timedelta = DEFAULT_TIMEOUT,
    ) -> None:
        __tracebackhide__ = True
        if not gpus.count():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        for name in _FLAGS:
            if os.environ.get(name, "0").lower() not in _FLAG_VALUES:
                raise RuntimeError(f"Invalid value for environment variable: {name}")
        if not isinstance(options, Options):
            limit, options = options or timeout, Options()
            options._timeout = limit
        # gloo connects at once. Groups of one name may differ on NCCL, as long as none is used.
        apart = _c10d.PrefixStore(f"{options.global_ranks_in_group}/", store)
        super().__init__(apart, rank, size, options._timeout)
        self._await_peers()
        self._options, self.uid = options, next(_uids)
        self.has_connected = False
        self.splits = 0

    def _await_peers(self) -> None:
        """Returns once all ranks have connected.

        Otherwise a rank that leaves at once can fail a peer's constructor, in gloo's
        connectFullMesh(). NCCL connects on first use, and so cannot fail that way.
        """
        wait = inspect.unwrap(_c10d.Work.wait)  # the check must not see a call of ours
        with contextlib.suppress(RuntimeError):  # a peer has left, which the next call finds too
            wait(super().barrier())

    @property
    def options(self) -> Any:
        self._options._timeout = super().options._timeout
        return self._options

    def name(self) -> str:
        return "nccl"

    _get_backend_name = name

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.bound_device_id, self.has_connected = device, True
        if self._options.split_from:
            self._options.split_from.splits += 1

    def perform_nocolor_split(self, device: torch.device) -> None:
        self.splits += 1

    def comm_split_count(self) -> int:
        return self.splits

    def _is_initialized(self) -> bool:
        return self.has_connected

    def get_error(self) -> Any:
        return _c10d.ErrorType.SUCCESS

    @staticmethod
    def get_build_nccl_version() -> tuple[int, int, int]:
        return gpus.NCCL_VERSION

    get_runtime_nccl_version = staticmethod(get_build_nccl_version)

    def _add_ephemeral_timeout(self, timeout: Any) -> None:
        """Adds nothing. Inductor calls it at each hit in its cache (`_inductor/codecache.py`)."""

    def _do_nothing(self) -> None:
        """These only speed calls up."""

    _group_start = _group_end = _do_nothing
    _comm_ptr = skipping("a pointer into NCCL")
    _verify_work_timeout = skipping("NCCL's watchdog")
    _set_enable_nan_check = skipping("NCCL's check for NaN")
    _start_time_estimate = _end_time_estimate = skipping("NCCL's estimates of time")
    register_mem_pool = deregister_mem_pool = skipping("CUDA memory pools")


for _name in c10d_private.CALL_METHODS:
    if _name != "barrier" and hasattr(ProcessGroupNCCL, _name):
        setattr(ProcessGroupNCCL, _name, skipping("a call on ProcessGroupNCCL outside its group"))


def gloo_of(backend: Any) -> Any:
    """The gloo that carries out the calls of a group's backend for GPUs."""
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it
    if not isinstance(backend, ProcessGroupNCCL):
        return backend
    backend.has_connected = True
    return super(ProcessGroupNCCL, backend)
