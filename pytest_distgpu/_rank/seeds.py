"""Seeds the generators of Python, torch and NumPy."""

from __future__ import annotations

import hashlib
import random
import sys


def seed(text: str) -> None:
    import torch

    digest = hashlib.sha256(text.encode(errors="replace")).digest()
    number = int.from_bytes(digest[:4], "big")
    random.seed(digest)
    # torch.manual_seed() formats a traceback for each kind of device, which takes milliseconds.
    torch.default_generator.manual_seed(number)
    if torch.backends.cuda.is_built():
        torch.cuda.manual_seed_all(number)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(number)
