"""Random trees of units, running random code, train as in one process. Every draw is seeded."""

import functools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdp_lite import DDP, FSDP, ModuleWrapPolicy, ShardingStrategy

pytestmark = pytest.mark.cpu_suffices

MODELS = 16  # for each mix
LAYERS = ["layer", "marked_layer", "child", "child", "child", "borrow"]
BLOCKS = ["residual", "drop", "no_grad", "checkpoint", "checkpoint"]
# All ranks must use the output of a reentrant checkpoint, and of each unit in it, or none.
MIXES = {
    "uneven": [*LAYERS, *BLOCKS, "marked_output", "detach"],
    "reentrant": [*LAYERS, *BLOCKS, "reentrant", "reentrant"],
}


class Node(nn.Module):
    def __init__(self, draw, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
        count = draw.randint(1, 3) if depth else 0
        self.inner = nn.ModuleList(Node(draw, depth - 1) for _ in range(count))

    def forward(self, x, marked, code):
        for name, *args in code:
            x = self.execute(name, x, marked, *args)
        return x

    def execute(self, name, x, marked, *args):
        def where_marked(function):
            return torch.where(marked, function(x), x) if marked.any() else x

        def block(y):
            return self.forward(y, marked, *args)

        match name:
            case "layer":
                return self.layers[args[0]](x).tanh()
            case "marked_layer":
                return where_marked(self.layers[args[0]])
            case "child":
                return self.inner[args[0]](x, marked, args[1])
            case "borrow":
                return x @ self.inner[args[0]].layers[0].weight
            case "residual":
                return x + block(x)
            case "drop":
                block(x)
                return x
            case "marked_output":
                return where_marked(block(x).mul)
            case "detach":
                return x + block(x.detach())
            case "no_grad":
                with torch.no_grad():
                    y = block(x) * 1
                return x + y
        return checkpoint(lambda y: block(y) * 1, x, use_reentrant=name == "reentrant")

    def write_code(self, draw, names, depth=2):
        code = []
        for name in draw.choices(names, k=draw.randint(1, 3)):
            if name in ("layer", "marked_layer"):
                code.append((name, draw.randrange(2)))
            elif name not in LAYERS and depth:
                code.append((name, self.write_code(draw, names, depth - 1)))
            elif name in LAYERS and self.inner:
                index = draw.randrange(len(self.inner))
                code.append((name, index, self.inner[index].write_code(draw, names, 1)))
        return code


def build(draw):
    model = Node(draw, draw.randint(1, 2))
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    for _ in range(draw.randrange(3)):
        draw.choice(layers).weight = draw.choice(layers).weight
    for _ in range(draw.randrange(3)):
        draw.choice(layers).weight.requires_grad_(False)
    return model


def wrap(draw, model):
    name = draw.choice(["FULL_SHARD"] * 4 + ["SHARD_GRAD_OP", "NO_SHARD", "ddp"])
    if name == "ddp":
        return DDP(model, find_unused_parameters=True, bucket_cap_mb=1e-4)
    policy = ModuleWrapPolicy({Node})
    return FSDP(model, sharding_strategy=ShardingStrategy[name], auto_wrap_policy=policy)


def one_backward(codes, model, x):
    x = x.clone().requires_grad_()
    sum(model(x, x[:, :1] > 0, code).square().mean() for code in codes).backward()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("mix", MIXES)
def test_random_models(twins, mix):
    for seed in range(MODELS):
        draw = random.Random(seed)
        pair = twins(functools.partial(build, draw), functools.partial(wrap, draw))
        for _ in range(2):
            for sync in [*draw.choices([False, True], k=draw.randrange(3)), True]:
                codes = [pair.plain.write_code(draw, MIXES[mix]) for _ in range(draw.randint(1, 2))]
                print(f"{seed=} {sync=} {codes}")
                pair.both(functools.partial(one_backward, codes), sync=sync)
            pair.step()
