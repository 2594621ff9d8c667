"""Seeded programs under strict: sound ones pass, and one lost wait or one swap is named."""

import dataclasses
import random

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import run

SIZE = 3
GROUPS = [(0, 1, 2), (0, 1, 2), (0, 1), (1, 2)]
SEEDS = range(4)


@dataclasses.dataclass(frozen=True)
class Step:
    op: str  # "all_reduce", "send" or "batch"
    group: int
    ranks: tuple  # that take part; a send goes from the first to the second
    size: int  # of this step alone, so that a report shows which step it means
    wait_after: int | None  # further steps; None loses the wait


def generate(draw, length=40):
    """Every rank starts its calls in one order, which is sound on NCCL."""
    steps = [Step("all_reduce", index, ranks, 1, 0) for index, ranks in enumerate(GROUPS)]
    for size in range(2, length):
        op, group = draw.choice(["all_reduce", "send", "batch"]), draw.randrange(len(GROUPS))
        ranks = GROUPS[group] if op == "all_reduce" else tuple(draw.sample(GROUPS[group], 2))
        steps.append(Step(op, group, ranks, size, draw.choice([0, 1, 4])))
    return steps


def start(step, rank, group, buffer):
    """Starts the call on its own row of a shared buffer."""
    x = buffer[step.size, : step.size].fill_(1)
    if step.op == "all_reduce":
        return x, [dist.all_reduce(x, group=group, async_op=True)]
    peer = step.ranks[rank == step.ranks[0]]
    if step.op == "send":
        return x, [(dist.isend if rank == step.ranks[0] else dist.irecv)(x, peer, group)]
    calls = [(dist.isend, x.clone()), (dist.irecv, x)]
    return x, dist.batch_isend_irecv([dist.P2POp(*call, peer, group) for call in calls])


def execute(comms, programs):
    groups = [comms.group, *(dist.new_group(members) for members in GROUPS[1:])]
    steps, buffer, pending = programs[comms.rank], torch.zeros(64, 64), []
    for number in range(len(steps) + 5):
        if number < len(steps) and comms.rank in (step := steps[number]).ranks:
            x, works = start(step, comms.rank, groups[step.group], buffer)
            pending.append((number + (step.wait_after or 0), step, x, works))
        for due, step, x, works in pending:
            if due == number:
                for work in works if step.wait_after is not None else ():
                    work.wait()
                x.add_(1)
    return buffer[2:].sum().item()


@pytest.mark.parametrize("seed", range(8))
def test_a_sound_program_passes(seed):
    steps = generate(random.Random(seed))
    sums = run(execute, world_size=SIZE, args=([steps] * SIZE,), device="cpu", strict=True)
    for rank, total in enumerate(sums):
        own = [step for step in steps[len(GROUPS) :] if rank in step.ranks]
        values = [1 + (len(step.ranks) if step.op == "all_reduce" else 1) for step in own]
        assert total == sum(step.size * value for step, value in zip(own, values, strict=True))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("op", ["all_reduce", "send", "batch"])
def test_a_lost_wait_is_named(failure, op, seed):
    draw = random.Random(f"{op}:{seed}")
    steps = generate(draw)
    index = draw.choice([i for i, step in enumerate(steps) if step.op == op and step.size > 1])
    culprit = draw.choice(steps[index].ranks)
    programs = [list(steps) for _ in range(SIZE)]
    programs[culprit][index] = dataclasses.replace(steps[index], wait_after=None)

    report = failure(execute, programs, world_size=SIZE, strict=True)

    assert report.summary.startswith(f"missing wait(): rank {culprit} writes the ")
    assert f"(float32[{steps[index].size}], " in report.partition("The call, ")[2].splitlines()[0]


# Two calls that gloo lets ranks 0 and 1 make in either order, and what NCCL makes of it.
SWAPS = {
    "groups": ("all_reduce", [(0, GROUPS[0]), (2, GROUPS[2])], "in opposite orders"),
    "messages": ("send", [(0, (0, 1)), (0, (1, 0))], "both "),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", SWAPS)
def test_two_swapped_calls_are_named(failure, kind, seed):
    draw = random.Random(f"{kind}:{seed}")
    op, places, words = SWAPS[kind]
    pair = [Step(op, group, ranks, 50 + i, 1) for i, (group, ranks) in enumerate(places)]
    steps = generate(draw)
    index, culprit = draw.randrange(len(GROUPS), len(steps)), draw.randrange(2)
    programs = [
        [*steps[:index], *(pair[::-1] if rank == culprit else pair), *steps[index:]]
        for rank in range(SIZE)
    ]

    report = failure(execute, programs, world_size=SIZE, strict=True)

    assert words in report.summary
    assert "float32[50]" in report
    assert "float32[51]" in report
