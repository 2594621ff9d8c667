"""The program that stored the files beside it, each rank's `optimizer.state_dict()`.

`unstamped` is from commit eca0306, `stamped` from 400a333, and `pickled` from the commit that added
FSDPTensor. They must load in every later version, so never make them again. With such a commit's
fsdp_lite on the path, it was run as:

    torchrun --nproc-per-node 2 make.py PREFIX
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

from fsdp_lite import FSDP


class OwnAdam(torch.optim.Adam):
    """400a333 pickled the state of an optimizer that was not torch's own with extra attributes."""


OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.05),
    "own_adam": lambda parameters: OwnAdam(parameters, 0.05),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9),
}


class Model(nn.Module):
    """On two ranks, `weight` is split, and each of the others lies on one rank."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.weight = nn.Parameter(torch.arange(12.0).view(3, 4).sin())
        self.bias = nn.Parameter(torch.arange(3.0).cos())

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias) * self.scale


def train(model, optimizer):
    for _ in range(2):
        model(torch.arange(8.0).view(2, 4).cos()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    states = {}
    for name, make_optimizer in OPTIMIZERS.items():
        model = FSDP(Model())
        optimizer = make_optimizer(model.parameters())
        train(model, optimizer)
        states[name] = optimizer.state_dict()
    torch.save(states, f"{sys.argv[1]}_{dist.get_rank()}.pt")
    dist.destroy_process_group()
