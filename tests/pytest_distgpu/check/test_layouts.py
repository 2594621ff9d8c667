"""Tensors that are not contiguous: exactly those that gloo gets wrong fail."""

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import run
from pytest_distgpu._check import layouts

LAYOUTS = {
    "contiguous": lambda rows: torch.zeros(rows, 3),
    "transposed": lambda rows: torch.zeros(3, rows).T,
    "gaps": lambda rows: torch.zeros(rows, 6)[:, ::2],
}


def values(seed, rows=2):
    return torch.arange(rows * 3.0).view(rows, 3) + 100 * seed


def collective(op, rank, source, target):
    """Makes a call. Gives its two lists of tensors, and whether its result is right."""
    both = range(2)

    def given(seed, rows=2):
        return LAYOUTS[source](rows).copy_(values(seed, rows))

    mine = slice(2 * rank, 2 * rank + 2)
    rows = 4 if op in ("all_gather_into_tensor", "all_to_all_single") else 2
    out = [LAYOUTS[target](rows) for _ in range(2 if op == "all_gather" else 1)]
    if op in ("all_reduce", "broadcast"):
        inputs = []
        out[0].copy_(values(rank))
        dist.all_reduce(*out) if op == "all_reduce" else dist.broadcast(*out, 0)
        expected = values(0) + values(1) * (op == "all_reduce")
    elif op in ("all_gather", "all_gather_into_tensor"):
        inputs, expected = [given(rank)], torch.cat([values(0), values(1)])
        getattr(dist, op)(out if op == "all_gather" else out[0], *inputs)
    elif op == "reduce_scatter":
        inputs, expected = [given(rank + 5 * i) for i in both], values(5 * rank) * 2 + 100
        dist.reduce_scatter(*out, inputs)
    elif op == "scatter":
        inputs, expected = [] if rank else [given(i) for i in both], values(rank)
        dist.scatter(*out, inputs or None)
    else:
        inputs, parts = [given(rank, 4)], [values(i, 4)[mine] for i in both]
        expected = torch.cat(parts) if op == "all_to_all_single" else sum(parts)
        getattr(dist, op)(*out, *inputs)
    return out, inputs, torch.cat(out).equal(expected)


def survey(comms, op):
    """For each mix of layouts: whether gloo is right, and what the check would log."""
    found = {}
    for source in [*LAYOUTS, "mixed"]:
        for target in [*LAYOUTS, "mixed"]:
            if op == "all_to_all_single" and source != "contiguous":
                continue  # gloo raises
            mixed = ["contiguous", "transposed"][comms.rank]
            kinds = [mixed if kind == "mixed" else kind for kind in (source, target)]
            *tensors, right = collective(op, comms.rank, *kinds)
            call = op, *tensors, comms.rank, 2
            found[source, target] = (
                right,
                layouts.garbled_by_gloo(*call),
                layouts.orders_on_gloo(*call),
            )
    return found


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "op",
    [
        *("all_reduce", "broadcast", "all_gather", "all_gather_into_tensor", "scatter"),
        *("reduce_scatter", "reduce_scatter_tensor", "all_to_all_single"),
    ],
)
def test_the_rules_agree_with_what_gloo_does(op):
    first, second = run(survey, world_size=2, args=(op,), device="cpu", check=False)
    wrong, flagged = set(), set()
    for case in first:
        right, garbled, orders = zip(first[case], second[case], strict=True)
        if not all(right):
            wrong.add(case)
        if any(garbled) or any(a and b and a != b for a, b in zip(*orders, strict=True)):
            flagged.add(case)
    assert flagged == wrong


def reduce_a_column(comms):
    dist.all_reduce(torch.ones(3, 2)[:, 0])


def test_a_column_of_a_matrix(failure, line_of):
    report = failure(reduce_a_column)
    assert report.summary == (
        "all_reduce of a tensor that is not contiguous: "
        "ranks 0-1 gave a tensor with shape [3] and strides [2]"
    )
    assert line_of(reduce_a_column, "all_reduce") in report


def test_ranks_whose_tensors_lie_in_different_orders(failure):
    report = failure(
        lambda comms: dist.broadcast([torch.ones(2, 3), torch.ones(3, 2).T][comms.rank], 0)
    )
    assert report.summary == (
        "collective mismatch in the layout of broadcast: "
        "contiguous on rank 0 against dimensions in the order [1, 0] on rank 1"
    )


@pytest.mark.world_size(2, device="cpu")
def test_layouts_that_gloo_gets_right_or_refuses_pass(with_comms, rank):
    images = torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last)
    row = [torch.ones(1, 3), torch.ones(3, 1).T][rank]
    for x in (images, row, torch.ones(2, 3).T, torch.ones(1, 4)[:, 0]):
        dist.all_reduce(x)
        assert x.eq(2).all()
    alone = [dist.new_group([0]), dist.new_group([1])][rank]
    dist.all_reduce(torch.ones(3, 2)[:, 0], group=alone)
    with pytest.raises(RuntimeError, match="invalid root rank"):
        dist.broadcast(torch.ones(3, 2)[:, 0], group_src=9)
