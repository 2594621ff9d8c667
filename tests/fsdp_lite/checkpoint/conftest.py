import copy
import functools
import types

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint  # so that the ranks inherit it
import torch.nn.functional as F
from torch import nn

from fsdp_lite import DDP, FSDP, ModuleWrapPolicy, ShardingStrategy, full_state_dict


class Net(nn.Module):
    """Parameters of 0 to 3 dimensions, some tied, frozen or unused, in sizes that do not divide."""

    def __init__(self, width=5):
        super().__init__()
        self.embed = nn.Embedding(7, width)
        self.conv = nn.Conv1d(width, width, 3)
        self.module = nn.Linear(width, width)  # the name that DDP uses too
        self.head = nn.Linear(width, 7)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.rand(()) + 0.5)
        self.frozen = nn.Parameter(torch.rand(width), requires_grad=False)
        self.unused = nn.Parameter(torch.rand(2))
        self.register_buffer("order", torch.randperm(width))
        self.register_buffer("scratch", torch.rand(2), persistent=False)

    def forward(self, tokens):
        hidden = self.conv(self.embed(tokens).mT).squeeze(-1)[:, self.order]
        return self.head(self.module(hidden.tanh()) * self.gain + self.frozen)


def nested(model, **options):
    return FSDP(model, auto_wrap_policy=ModuleWrapPolicy({nn.Conv1d, nn.Linear}), **options)


WRAPPINGS = {
    "plain": lambda model: model,
    "ddp": functools.partial(DDP, find_unused_parameters=True),
    "fsdp": FSDP,
    "nested": nested,
    "no_shard": functools.partial(nested, sharding_strategy=ShardingStrategy.NO_SHARD),
    "grad_op": functools.partial(nested, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
}


class Job:
    """A model and its optimizer, trained on batches that depend on the step alone."""

    def __init__(self, wrapping="nested", seed=0, optimizer=torch.optim.AdamW, width=5):
        torch.manual_seed(seed)
        self.device = torch.device("cpu")
        if dist.is_initialized() and "nccl" in dist.get_backend_config():
            self.device = torch.device("cuda")
        self.alone = wrapping == "plain"
        wrap = WRAPPINGS[wrapping] if isinstance(wrapping, str) else wrapping
        self.model = wrap(Net(width).to(self.device))
        named = list(self.model.named_parameters())
        groups = [
            {"params": [p for name, p in named if "bias" not in name]},
            {"params": [p for name, p in named if "bias" in name], "weight_decay": 0.0},
        ]
        self.optimizer = optimizer(groups, lr=0.01)

    def train(self, steps):
        for step in steps:
            batch = torch.randint(7, (12, 4), generator=torch.Generator().manual_seed(step))
            if not self.alone:
                batch = batch.chunk(dist.get_world_size())[dist.get_rank()]
            batch = batch.to(self.device)
            F.cross_entropy(self.model(batch[:, :3]), batch[:, 3]).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            for group in self.optimizer.param_groups:
                group["lr"] *= 0.8
        return self

    def weights(self):
        return {name: value.cpu().clone() for name, value in full_state_dict(self.model).items()}

    def snapshot(self):
        state = copy.deepcopy(self.optimizer.state_dict())
        return self.weights(), state["state"], [group["lr"] for group in state["param_groups"]]


@pytest.fixture
def kit():
    """What the checkpoint tests build on."""
    identical = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
    return types.SimpleNamespace(Job=Job, Net=Net, assert_identical=identical)
