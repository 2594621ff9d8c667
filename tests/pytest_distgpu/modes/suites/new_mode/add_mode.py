"""Stands for the folder's being in `_modes/`, and for its one line in the options."""

import os

from pytest_distgpu import _modes
from pytest_distgpu._plugin import options

_modes.__path__.append(os.path.dirname(__file__))
options._OPTIONS += (options._Option("greeting", options._flag, "greet", mode=True),)
