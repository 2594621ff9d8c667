"""A plain script that calls `run()` at its top level."""

import sys

from pytest_distgpu import run


class Box:
    def __init__(self, value):
        self.value = value


boxes = run(lambda comms: Box(comms.rank), world_size=2)
print([box.value for box in boxes if isinstance(box, Box)], "pytest" in sys.modules)
