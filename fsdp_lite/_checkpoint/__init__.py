"""Sharded checkpoints in the format of torch.distributed.checkpoint (DCP).

A *key* is a path in the nested state dict, such as `("model", "head.weight")`. A *piece* is the
run of a flattened tensor that one rank holds. A *chunk* is a rectangular part of a piece, which
is what DCP stores. docs/fsdp_lite/checkpoints.md describes the format.
"""

from .api import load_checkpoint, save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
