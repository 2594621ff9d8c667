"""Seeded programs on real ranks: sound ones pass, and one changed call is named."""

import dataclasses
import random
import re
import time

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import run

SIZE = 3
GROUPS = [(0, 1, 2), (0, 1, 2), (0, 1), (1, 2), (0, 2)]
ROOTED = ("broadcast", "reduce", "gather", "scatter")
REDUCING = ("all_reduce", "reduce", "reduce_scatter")
COLLECTIVES = (
    *ROOTED,
    "all_reduce",
    "reduce_scatter",
    "all_gather",
    "all_to_all_single",
    "barrier",
)


@dataclasses.dataclass(frozen=True)
class Step:
    op: str
    group: int
    ranks: tuple  # that take part; the first is the root or the sender
    shape: tuple  # of this step alone, so that a report shows which step it means
    dtype: str
    reduce_op: str
    wait_after: int  # further steps; 0 is a blocking call
    pause: float  # of the last rank
    swapped_root: bool = False


def generate(draw, length):
    steps = []
    for number in range(length):
        op = draw.choice([*COLLECTIVES, "send", "send"])
        group = draw.randrange(len(GROUPS))
        ranks = draw.sample(GROUPS[group], 2 if op == "send" else len(GROUPS[group]))
        kind = draw.choice(["float32", "int32"]), draw.choice(["SUM", "MAX"])
        timing = draw.choice([0, 0, 1, 5]), draw.choice([0] * 9 + [0.02])
        steps.append(Step(op, group, tuple(ranks), (2, 3 + number), *kind, *timing))
    return steps


def start(step, rank, group):
    members = GROUPS[step.group]
    x = torch.ones(step.shape, dtype=getattr(torch, step.dtype))
    each = [x.clone() for _ in members]
    root = step.ranks[step.swapped_root]
    if step.op == "send":
        now, later = (dist.send, dist.isend) if rank == root else (dist.recv, dist.irecv)
        work = (later if step.wait_after else now)(x, step.ranks[rank == root], group)
        return work if step.wait_after else None
    reduce_op = getattr(dist.ReduceOp, step.reduce_op)
    sends = [1 + rank + 2 * peer for peer in members]
    receives = [1 + peer + 2 * rank for peer in members]
    exchanged = [x.new_ones(sum(rows), *step.shape) for rows in (receives, sends)]
    arguments = {
        "broadcast": (x, root),
        "reduce": (x, root, reduce_op),
        "gather": (x, each if rank == root else None, root),
        "scatter": (x, each if rank == root else None, root),
        "all_reduce": (x, reduce_op),
        "reduce_scatter": (x, each, reduce_op),
        "all_gather": (each, x),
        "all_to_all_single": (*exchanged, receives, sends),
        "barrier": (),
    }[step.op]
    return getattr(dist, step.op)(*arguments, group=group, async_op=step.wait_after > 0)


def execute(comms, programs):
    groups = [comms.group, *(dist.new_group(members) for members in GROUPS[1:])]
    pending, made = [], 0
    for number, step in enumerate(programs[comms.rank]):
        if comms.rank in step.ranks:
            time.sleep(step.pause * (comms.rank == step.ranks[-1]))
            made += 1
            if work := start(step, comms.rank, groups[step.group]):
                pending.append((number + step.wait_after, work))
        for due, work in pending:
            if due == number:
                work.wait()
    for due, work in pending:
        if due > number:
            work.wait()
    return made


@pytest.mark.parametrize("seed", range(10))
def test_a_sound_program_passes(seed):
    steps = generate(random.Random(seed), 100)
    made = run(execute, world_size=SIZE, args=([steps] * SIZE,), device="cpu", timeout=60)
    assert made == [sum(rank in step.ranks for step in steps) for rank in range(SIZE)]


# By the field: the ops that have it, and the change.
MUTATIONS = {
    "dtype": (
        {*COLLECTIVES, "send"} - {"barrier"},
        lambda step: {"dtype": {"float32": "int32", "int32": "float32"}[step.dtype]},
    ),
    "shape": (
        {*COLLECTIVES, "send"} - {"barrier", "all_to_all_single"},
        lambda step: {"shape": step.shape[::-1]},
    ),
    "split sizes": ({"all_to_all_single"}, lambda step: {"shape": (1, step.shape[1])}),
    "reduce op": (REDUCING, lambda step: {"reduce_op": "MIN"}),
    "root": (ROOTED, lambda step: {"swapped_root": True}),
    "op": (COLLECTIVES, lambda step: {"op": "all_gather" if step.op == "barrier" else "barrier"}),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("field", MUTATIONS)
def test_a_mutated_call_is_named(failure, field, seed):
    draw = random.Random(f"{field}:{seed}")
    steps = generate(draw, 60)
    ops, change = MUTATIONS[field]
    index = draw.choice([index for index, step in enumerate(steps) if step.op in ops])
    step = steps[index]
    culprit = draw.choice(step.ranks)
    programs = [list(steps) for _ in range(SIZE)]
    programs[culprit][index] = dataclasses.replace(step, **change(step))

    report = failure(execute, programs, world_size=SIZE)

    assert report.summary.startswith(f"collective mismatch in the {field}")
    assert step.op in report.summary
    earlier = [other for other in steps[: index + 1] if other.group == step.group]
    if step.op == "send":
        number = sum(other.op == "send" and other.ranks == step.ranks for other in earlier)
        assert f"\nMessage {number} between " in report
    else:
        assert f"\nCall {sum(other.op != 'send' for other in earlier)} of " in report
    assert re.search(rf"^  rank {culprit} ", report, re.MULTILINE)
