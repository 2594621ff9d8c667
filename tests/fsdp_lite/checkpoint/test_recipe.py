"""The recipe at the top of the manual's page resumes exactly, wherever the job is killed."""

import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from fsdp_lite import full_state_dict
from pytest_distgpu import assert_resumes

PAGE = Path(__file__).parents[3] / "docs" / "fsdp_lite" / "checkpoints.md"


def build_model():
    """Its statistics and its dropout differ by rank."""
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))


def batch_of(step):
    generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
    return torch.randn(6, 3, generator=generator)


def train(comms, directory):
    recipe = re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]
    names = {"build_model": build_model, "batch_of": batch_of, "directory": directory, "steps": 2}
    exec(recipe, names)
    return full_state_dict(names["model"]), names["scheduler"].state_dict(), torch.rand(())


def test_the_manuals_recipe_equals_an_unbroken_run():
    assert_resumes(train, world_size=2, device="cpu", max_states=8)
