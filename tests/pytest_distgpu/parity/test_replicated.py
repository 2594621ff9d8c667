"""assert_replicated: what it compares, what it says, and that it stays out of other reports."""

import copy
import dataclasses

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from pytest_distgpu import RankFailure, assert_replicated, record_collectives, run

on_three = pytest.mark.world_size(3, device="cpu")
on_two = pytest.mark.world_size(2, device="cpu")


@dataclasses.dataclass
class Progress:
    epoch: int


def training_state():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    model.register_buffer("mask", torch.tensor([True, False]), persistent=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).square().sum().backward()
    optimizer.step()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {"model": model, "optimizer": optimizer, "rest": [schedule, Progress(1)]}


def message_for(value, **options):
    with pytest.raises(AssertionError) as caught:
        assert_replicated(value, **options)
    return str(caught.value)


@on_two
def test_equal_values_of_every_kind_pass(with_comms):
    square = torch.arange(4.0).view(2, 2)
    state = training_state()
    dtypes = [torch.bool, torch.int8, torch.bfloat16, torch.float8_e4m3fn, torch.cdouble]
    assert_replicated(
        [
            state,
            state["model"].parameters(),
            [square.to(dtype) for dtype in dtypes],
            square.T.contiguous().T if with_comms.rank else square,  # strides do not count
            (square.to_sparse(), torch.empty(0, 3), numpy.arange(3)),
            dict(sorted({"a": 1, "b": None}.items(), reverse=bool(with_comms.rank))),
            {"é", b"x", float("nan"), torch.float32},
        ]
    )


CHANGES = {
    "['model'].0.weight": lambda state: state["model"][0].weight.detach().neg_(),
    "['model'].1.running_mean": lambda state: state["model"][1].running_mean.add_(1e-6),
    "['model'].mask": lambda state: state["model"].mask.fill_(True),
    "['optimizer'].state[3]['exp_avg']": lambda state: (
        state["optimizer"].state[state["model"][1].bias]["exp_avg"].add_(1)
    ),
    "['optimizer'].param_groups[0]['lr']": lambda state: (
        state["optimizer"].param_groups[0].update(lr=1)
    ),
    "['rest'][0].state_dict()['gamma']": lambda state: setattr(state["rest"][0], "gamma", 1),
    "['rest'][1].epoch": lambda state: setattr(state["rest"][1], "epoch", 2),
}


@on_three
def test_every_rank_is_told_the_key_and_the_odd_rank(with_comms):
    original = training_state()
    for key, change in CHANGES.items():
        state = copy.deepcopy(original)
        if with_comms.rank == 0:
            change(state)
        first_line = message_for(state).splitlines()[0]
        assert first_line == f"value{key} is not replicated: it differs on rank 0 from ranks 1, 2"


@on_two
def test_one_bit_is_a_difference_and_its_place_is_given(with_comms):
    tensor = torch.ones(2, 3)
    tensor.view(torch.int32)[1, 2] += with_comms.rank
    zero = torch.tensor(-0.0 if with_comms.rank else 0.0)
    assert message_for([tensor, zero]) == (
        "value[0] is not replicated: it differs on rank 1 from rank 0\n"
        "  1 of 6 elements, the first at [1, 2]: 1.0000001192092896 on rank 1, 1.0 on rank 0\n"
        "  1 more differs: value[1]"
    )


@on_two
def test_nan_is_equal_only_in_the_same_place(with_comms):
    tensor = torch.tensor([1, torch.nan])
    tensor.view(torch.int32)[1] += with_comms.rank  # another NaN
    assert_replicated([tensor, torch.complex(tensor, tensor)])
    assert "nan on rank 1, 1.0 on rank 0" in message_for(tensor.roll(with_comms.rank))


@on_two
def test_shapes_dtypes_and_keys_may_differ_without_a_hang(with_comms):
    rank = with_comms.rank
    assert "rank 1: float32[3]\n  rank 0: float32[2]" in message_for(torch.zeros(2 + rank))
    assert "rank 1: int32[1]" in message_for(torch.zeros(1).int() if rank else torch.zeros(1))
    assert "rank 1: 0\n  rank 0: absent" in message_for([0] * rank)
    assert "rank 1: absent" in message_for([torch.ones(1)] * (1 - rank))


@on_three
def test_only_the_group_is_compared_and_ranks_are_global(with_comms):
    group = dist.new_group([1, 2])
    if with_comms.rank == 0:
        with pytest.raises(ValueError, match="Rank 0 is not in group"):
            assert_replicated(1, group)
        return
    assert_replicated(torch.ones(2), group)
    assert "2 on rank 2, 1 on rank 1" in message_for(torch.tensor(with_comms.rank), group=group)


@pytest.mark.world_size(4, device="cpu")
def test_a_dtensor_is_compared_among_the_ranks_with_the_same_shard(with_comms):
    mesh = init_device_mesh("cpu", (2, 2))
    local = torch.tensor([with_comms.rank % 2])
    assert_replicated(DTensor.from_local(local, mesh, [Replicate(), Shard(0)]))
    drifted = DTensor.from_local(local + (with_comms.rank == 3), mesh, [Replicate(), Shard(0)])
    assert "differs on rank 3 from rank 1" in message_for(drifted)


@on_two
def test_what_cannot_be_compared_is_refused_on_every_rank(with_comms):
    with pytest.raises(TypeError, match=r"On rank 1, value\['x'\] is a object"):
        assert_replicated({"x": object() if with_comms.rank else 1})
    with pytest.raises(TypeError, match=r"value\.weight has no values"):
        assert_replicated(nn.Linear(1, 1, device="meta"))
    with pytest.raises(TypeError, match="put them in a list"):
        assert_replicated(torch.ones(1), torch.ones(1))


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="with_comms"):
        assert_replicated(1)


@on_two
def test_it_makes_no_noise_in_a_recording(with_comms):
    with record_collectives() as calls:
        assert_replicated(torch.ones(2))
        dist.barrier()
        message_for(torch.tensor(with_comms.rank))
    assert [call.op for call in calls] == ["barrier"]


def report_of(last_step):
    def program(comms):
        dist.broadcast(torch.ones(7), 0)
        for _ in range(5):
            assert_replicated(torch.ones(2))
        last_step(comms.rank)

    with pytest.raises(RankFailure) as caught:
        run(program, world_size=2, device="cpu")
    return str(caught.value)


def test_it_is_not_among_the_calls_that_agreed_before_a_mismatch():
    report = report_of(
        lambda rank: dist.all_reduce(torch.ones(1).to((torch.int32, torch.float32)[rank]))
    )
    assert "Last calls that agreed:\n  broadcast(float32[7]" in report
    assert "all_gather" not in report


def test_a_rank_that_calls_it_alone_is_reported_with_the_programs_own_last_calls():
    report = report_of(lambda rank: rank or assert_replicated(1))
    waiting, _, last_calls = report.partition("Last calls of rank 1:\n")
    assert "deadlock" in waiting
    assert "in assert_replicated()" in waiting
    assert last_calls.startswith("  #1  broadcast(float32[7]")
    assert "#2" not in last_calls
