"""What NVML says of a simulated GPU. It needs no torch, since `nvidia-smi` says the same.

The readings are those of an idle GPU, and never change.
"""

from __future__ import annotations

import uuid

NAME = "Simulated GPU"
CAPABILITY = (9, 0)
CUDA_VERSION = "12.8"  # for a build of torch that has none
DRIVER_VERSION = "570.00.00"
CLOCK_MHZ, MEMORY_CLOCK_MHZ = 1980, 2619
CELSIUS = 30
WATTS, MOST_WATTS = 70, 700


def uuid_of(gpu: int) -> uuid.UUID:
    """Of the GPU with that index on the machine. As real ones do, they differ from the start."""
    return uuid.uuid5(uuid.NAMESPACE_OID, f"simulated GPU {gpu}")


def name_by_uuid(gpu: int) -> str:
    """As `nvidia-smi` prints it, and as CUDA_VISIBLE_DEVICES takes it."""
    return f"GPU-{uuid_of(gpu)}"
