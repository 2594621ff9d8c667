"""A small FSDP, DDP, sharded tensor and sharding-rule library on torch.distributed."""

from . import sharded_tensor, spmd
from ._checkpoint import load_checkpoint, save_checkpoint
from ._sharding import (
    ChunkShardingSpec,
    Partial,
    ProcessMesh,
    Replicate,
    Shard,
    ShardedTensor,
    consistent_init,
    shard_tensor,
)
from ._training import (
    DDP,
    FSDP,
    DistributedDataParallel,
    FullyShardedDataParallel,
    MixedPrecision,
    ModuleWrapPolicy,
    ShardingStrategy,
    SizeWrapPolicy,
    full_state_dict,
    load_full_state_dict,
    local_shard,
)

__all__ = [
    "DDP",
    "FSDP",
    "ChunkShardingSpec",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "MixedPrecision",
    "ModuleWrapPolicy",
    "Partial",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "ShardedTensor",
    "ShardingStrategy",
    "SizeWrapPolicy",
    "consistent_init",
    "full_state_dict",
    "load_checkpoint",
    "load_full_state_dict",
    "local_shard",
    "save_checkpoint",
    "shard_tensor",
    "sharded_tensor",
    "spmd",
]
