"""A small FSDP, DDP, sharded tensor and sharding-rule library on torch.distributed."""

from ._checkpoint import *  # noqa: F403
from ._sharding import *  # noqa: F403
from ._training import *  # noqa: F403
