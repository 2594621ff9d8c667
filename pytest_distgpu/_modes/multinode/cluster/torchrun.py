"""What torchrun tells a node through the environment."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass

from ...._core import settings as _settings
from ...._core.environment import NodeLayout, torchrun_variables
from ...._core.errors import BadInput

PATIENCE = "DISTGPU_NODE_TIMEOUT"
_DEFAULT_PATIENCE = 30.0
_COMMAND = (
    "torchrun --nnodes=N --node-rank=I --nproc-per-node=1 --master-addr=HOST "
    "-m pytest --distgpu-multinode"
)
# True of the pytest process, and no library takes them as a call to open a process group.
_KEPT = ("GROUP_RANK", "GROUP_WORLD_SIZE")


@dataclass(frozen=True)
class Place:
    """A node's place in the run, and where the store is."""

    node: int
    nodes: int
    host: str
    port: int
    agent_has_store: bool  # else node 0 must open it
    patience: float  # seconds of silence after which a node is lost

    @property
    def patience_to_join(self) -> float:
        """The seconds to wait for a node's first message.

        A node sends no heartbeat while it collects, since that thread would rule out forking it.
        """
        return 10 * self.patience


def read(env: Mapping[str, str]) -> Place:
    """This node's place, from torchrun's variables. Raises BadInput if they are unusable."""

    def text(name: str) -> str:
        if not (value := env.get(name, "").strip()):
            raise BadInput(
                f"--distgpu-multinode needs torchrun, but {name} is not set. "
                f"On each machine, run: {_COMMAND}"
            )
        return value

    def number(name: str) -> int:
        if not (value := text(name)).isdecimal():
            raise BadInput(f"{name} is {value!r}, not a number: leave it to torchrun to set")
        return int(value)

    node, nodes = number("GROUP_RANK"), number("GROUP_WORLD_SIZE")
    if (processes := number("WORLD_SIZE")) != nodes:
        raise BadInput(
            f"--distgpu-multinode needs one pytest on each machine, but torchrun started "
            f"{processes} on {nodes}: use --nproc-per-node=1. pytest starts the ranks itself"
        )
    patience: object = env.get(PATIENCE, "").strip() or _DEFAULT_PATIENCE
    with contextlib.suppress(ValueError):
        patience = float(str(patience))
    return Place(
        node,
        nodes,
        text("MASTER_ADDR"),
        number("MASTER_PORT"),
        env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        _settings.seconds(PATIENCE, patience),
    )


def withdraw(env: MutableMapping[str, str]) -> dict[str, str]:
    """Removes, and returns, the variables that would make pytest look like a rank."""
    names = torchrun_variables(0, 1, NodeLayout(0, 1)).keys() - _KEPT
    names |= {name for name in env if name.startswith("TORCHELASTIC_")}
    return {name: env.pop(name) for name in names if name in env}
