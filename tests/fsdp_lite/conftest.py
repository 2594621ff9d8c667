"""Imports what optimizers and `spmd.trace()` import on first use, so that the ranks inherit it."""

import torch._dynamo  # noqa: F401

import fsdp_lite.spmd._planner  # noqa: F401
