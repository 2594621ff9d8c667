"""Sharded tensors."""

from .placements import ChunkShardingSpec, Partial, ProcessMesh, Replicate, Shard
from .random_fill import consistent_init
from .tensor import ShardedTensor, shard_tensor

__all__ = [
    "ChunkShardingSpec",
    "Partial",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "ShardedTensor",
    "consistent_init",
    "shard_tensor",
]
