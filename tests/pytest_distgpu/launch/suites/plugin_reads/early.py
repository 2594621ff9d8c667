"""A plugin that reads RANK on import."""

import os

RANK = int(os.getenv("RANK", 0))
