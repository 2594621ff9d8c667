"""The simulated machine that a process passes on to its children, in one environment variable."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass

from .errors import BadInput

VARIABLE = "DISTGPU_SIMULATION"  # `_distgpu_autoload.py` spells it too


@dataclass(frozen=True)
class Simulation:
    """The GPUs that children get, the rules that they are checked by, and who watches them.

    Attributes:
        gpus: How many the machine has, before CUDA_VISIBLE_DEVICES narrows them.
        memory: The bytes of each.
        check: Whether the collectives of children are logged.
        strict: As the keyword of that name.
        allow_races_in: As the ini option of that name.
        directory: Holds the watcher's socket and the logs. Empty if nobody watches.
        owner: Names the test, fixture or command whose end is also that of the children.
        measure: Whether children count their collectives and their peak memory.
    """

    gpus: int
    memory: int = 80 << 30
    check: bool = True
    strict: bool | None = None
    allow_races_in: tuple[str, ...] = ()
    directory: str = ""
    owner: str = ""
    measure: bool = False

    def encode(self) -> str:
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))


# What this process last passed on. It outlasts a test that clears `os.environ`.
current: Simulation | None = None
# Whether the launcher started this process, and so gives it its GPUs and watches it itself.
is_launched = False


def inherited() -> Simulation | None:
    """The simulation that the environment asks for. Raises BadInput if it cannot be read."""
    if not (text := os.environ.get(VARIABLE)):
        return None
    try:
        fields = json.loads(text)
        return Simulation(**{**fields, "allow_races_in": tuple(fields["allow_races_in"])})
    except (KeyError, TypeError, ValueError):
        raise BadInput(
            f"{VARIABLE} is {text!r}. It is not for setting by hand: unset it, and start the "
            "program with `distgpu run -- COMMAND`"
        ) from None


def variables(simulation: Simulation) -> dict[str, str]:
    """What a child's environment needs. With the second at 0, torch calls no entry point."""
    return {VARIABLE: simulation.encode(), "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}


def pass_on(simulation: Simulation) -> None:
    """Gives `simulation` to the processes that this one starts from now on."""
    global current
    current = simulation
    os.environ.update(variables(simulation))
