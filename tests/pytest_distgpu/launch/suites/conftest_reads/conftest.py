"""Reads WORLD_SIZE on import."""

import builtins
import os

builtins.SIZE = os.getenv("WORLD_SIZE", "1")
