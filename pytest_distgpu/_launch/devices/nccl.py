"""The environment that NCCL gets in a rank."""

from __future__ import annotations

from collections.abc import Mapping

from .choice import Placement


def variables(
    placement: Placement, rank: int, one_machine: bool, given: Mapping[str, str]
) -> dict[str, str]:
    """What to add to `given`, the environment of a rank. The user's own settings mostly win."""
    defaults = {
        # As torchrun sets it, in torch/distributed/elastic/agent/server/local_elastic_agent.py.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        # After a timeout, ProcessGroupNCCL::Watchdog::runLoop sleeps four times this long before
        # it aborts the rank. With torch's 15 s, the test's own timeout would often come first.
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250",
    }
    # A container's other interfaces often lead nowhere, and NCCL would hang.
    if placement.gpus and one_machine:
        defaults["NCCL_SOCKET_IFNAME"] = "lo"
        if "NCCL_DEBUG" not in given:
            # Without them, NCCL's errors give no cause. It would write them to stdout.
            defaults |= {"NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": "/dev/stderr"}
    added = {name: value for name, value in defaults.items() if name not in given}
    if placement.shared:
        # NCCL refuses two ranks on one GPU only if they are on one host. Between hosts it must
        # then use sockets, and none of the links that join real machines.
        added |= {
            "NCCL_HOSTID": f"distgpu-rank-{rank}",
            "NCCL_NET": "Socket",
            "NCCL_IB_DISABLE": "1",
            "NCCL_MNNVL_ENABLE": "0",
            "NCCL_NVLS_ENABLE": "0",
        }
    return added
