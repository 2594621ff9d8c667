"""The running steps of optimizers that are not known to be right on shards."""

from __future__ import annotations

import sys
import traceback
from dataclasses import dataclass
from types import FrameType

import torch
from torch.optim import Optimizer

from .tags import Exchanges, Tag


@dataclass
class WatchedStep:
    optimizer: Optimizer
    frame: FrameType  # of the step: no hook runs after one that raised, but this leaves the stack
    before: list[tuple[torch.Tensor, torch.Tensor]]  # shards and their values, if it may be undone
    first_sum: Tag | None = None  # the first that it took of a shard

    def completed_a_sum(self) -> bool:
        return self.first_sum is not None and self.first_sum.exchanges != Exchanges.count()


steps: list[WatchedStep] = []  # outermost first: a step may call its base's, or another optimizer's


def running() -> list[WatchedStep]:
    frames = {frame for frame, _ in traceback.walk_stack(sys._getframe())} if steps else ()
    return [step for step in steps if step.frame in frames]


def note_sum(tag: Tag) -> None:
    for step in steps:
        step.first_sum = step.first_sum or tag
