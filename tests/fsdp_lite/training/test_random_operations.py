"""Random chains of operations give equal results on a wrapped and a plain model. Draws are seeded.

An error is accepted only where the plain model raises too, or where it names the way out.
"""

import random

import pytest
import torch
from torch import nn

from fsdp_lite import FSDP
from fsdp_lite._training.fsdp_tensor import whole_run

pytestmark = pytest.mark.cpu_suffices

CHAINS, LENGTH = 24, 16
SHAPES = [(), (4,), (4, 4), (4, 4), (2, 4), (2, 2, 4), (0, 4)]


def plain_like(x):
    return torch.arange(x.numel(), device=x.device).view(x.shape).to(x.dtype).cos()


def assign_data(x, y):
    if isinstance(x, nn.Parameter):
        x.data = x.data * 0.5 + y.sum().sin()


VIEWS = {
    "row": lambda x, y: x[1],
    "slice": lambda x, y: x[..., 1::2],
    "transpose": lambda x, y: x.transpose(0, -1),
    "view": lambda x, y: x.view(-1, 2),
    "unsqueeze": lambda x, y: x[None],
    "diagonal": lambda x, y: x.diagonal(),
    "chunk": lambda x, y: x.chunk(2)[-1],
    "data": lambda x, y: x.data,
}
READS = {
    "arithmetic": lambda x, y: x * 0.5 - y.tanh(),
    "where": lambda x, y: torch.where(x > y, x, -1.0),
    "plain_operand": lambda x, y: x + plain_like(x),
    "clone": lambda x, y: x.clone(memory_format=torch.contiguous_format),
    "like": lambda x, y: torch.full_like(x, 0.3, memory_format=torch.contiguous_format),
    "sum": lambda x, y: x.sum(),
    "mean": lambda x, y: x.mean(-1),
    "norm": lambda x, y: x.norm(),
    "max": lambda x, y: x.max(),
    "item": lambda x, y: y + x.min().item(),
    "product": lambda x, y: (x @ y).sin(),
    "cat": lambda x, y: torch.cat([x.flatten(), y.flatten()])[-4:],
    "cumsum": lambda x, y: x.cumsum(0),
    "sort": lambda x, y: x.sort().values.contiguous(),
    "batched": lambda x, y: torch._foreach_add([x, y], [y * 1, y])[0],
}
# A second operand is copied, since torch refuses only some overlaps with the first.
WRITES = {
    "scale": lambda x, y: x.mul_(0.7),
    "add": lambda x, y: x.add_(y.tanh()),
    "copy": lambda x, y: x.copy_(y * 1),
    "plain_copy": lambda x, y: x.copy_(plain_like(x)),
    "set_row": lambda x, y: x.__setitem__(0, 0.25),
    "set_index": lambda x, y: x.__setitem__([1, 0], y.sum().cos()),
    "clamp": lambda x, y: x.clamp_(-0.4, 0.6),
    "out": lambda x, y: torch.sin(x * 2, out=x),
    "random": lambda x, y: x.uniform_(),
    "batched_write": lambda x, y: torch._foreach_mul_([x, y], 0.9),
    "assign_data": assign_data,
    "transpose_in_place": lambda x, y: x.data.t_(),
}
OPERATIONS = {**VIEWS, **READS, **WRITES}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.all = nn.ParameterList(torch.randn(shape) for shape in SHAPES)

    def forward(self, x):
        return x * sum(parameter.sin().sum() for parameter in self.all)


def attempt(name, operands):
    torch.manual_seed(0)
    try:
        return OPERATIONS[name](*operands), None
    except (RuntimeError, IndexError) as error:
        return None, error


def assert_same(wrapped, plain):
    assert (wrapped.shape, wrapped.dtype) == (plain.shape, plain.dtype)
    if run := whole_run(wrapped):  # each rank checks its own part, which saves a gather
        found, expected = run.shard, run.cut.take(plain.detach())
    else:
        found, expected = torch.empty_like(plain).copy_(wrapped), plain.detach()
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.world_size(3)
def test_random_chains(twins):
    pair, succeeded = twins(Model, FSDP), set()
    for chain in range(CHAINS):
        draw = random.Random(chain)
        pair.both(lambda model, x: model(x).square().mean().mul(0.01).backward())
        pools = [[t for p in model.parameters() for t in (p, p.grad)] for model in pair.models]
        for name in draw.choices(list(OPERATIONS), k=LENGTH):
            newer_first = [1 + 4 * (i >= 2 * len(SHAPES)) for i in range(len(pools[0]))]
            picks = draw.choices(range(len(pools[0])), newer_first, k=2)
            print(f"{chain=} {name} {picks}")
            with torch.no_grad():
                found, error = attempt(name, [pools[1][i] for i in picks])
                if error and "summon_full_params" in str(error) and name == "transpose_in_place":
                    continue
                expected, plain_error = attempt(name, [pools[0][i] for i in picks])
                assert type(error) is type(plain_error), error or plain_error
                if error:
                    continue
                succeeded.add(name)
                if name not in WRITES:
                    assert_same(found, expected)
                    pools[0].append(expected)
                    pools[1].append(found)
        with torch.no_grad():
            for plain, wrapped in zip(*pools, strict=True):  # views have seen the later writes
                assert_same(wrapped, plain)
        for model in pair.models:
            model.zero_grad()
    pair.assert_same_state()
    assert succeeded >= set(OPERATIONS) - {"transpose_in_place"}
