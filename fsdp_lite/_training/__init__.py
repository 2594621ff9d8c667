"""Data-parallel training."""

from .ddp import DDP, DistributedDataParallel
from .fsdp import FSDP, FullyShardedDataParallel
from .fsdp_tensor import local_shard
from .options import MixedPrecision, ModuleWrapPolicy, ShardingStrategy, SizeWrapPolicy
from .state import full_state_dict, load_full_state_dict

__all__ = [
    "DDP",
    "FSDP",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "MixedPrecision",
    "ModuleWrapPolicy",
    "ShardingStrategy",
    "SizeWrapPolicy",
    "full_state_dict",
    "load_full_state_dict",
    "local_shard",
]
