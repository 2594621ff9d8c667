import threading

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import assert_replicated, record_collectives
from pytest_distgpu._check.log_format import QUIET

pytestmark = pytest.mark.world_size(2, device="cpu")


@pytest.mark.parametrize(
    "check",
    [True, pytest.param(False, marks=pytest.mark.world_size(2, device="cpu", check=False))],
)
def test_what_a_record_holds(with_comms, rank, check):
    x = torch.ones(2, 3, dtype=torch.float16)
    with record_collectives() as calls:
        dist.all_reduce(x, dist.ReduceOp.MAX)
        dist.broadcast(x, 1)
        dist.all_gather([x.clone(), x.clone()], x)
        dist.recv(x, 0) if rank else dist.send(x, 1)
        dist.barrier()
    data = ((2, 3),), torch.float16, 12, (0, 1)
    assert [tuple(vars(call).values()) for call in calls] == [
        ("all_reduce", *data, "MAX", None, None),
        ("broadcast", *data, None, 1, None),
        ("all_gather", *data, None, None, None),
        (["send", "recv"][rank], *data, None, None, 1 - rank),
        ("barrier", (), None, 0, (0, 1), None, None, None),
    ]


def test_recordings_nest_and_end_on_an_exception(with_comms):
    with record_collectives() as outer:
        with pytest.raises(KeyError), record_collectives() as inner:
            assert inner == outer == []
            dist.barrier()
            raise KeyError
        dist.all_reduce(torch.ones(1))
    dist.barrier()
    assert [call.op for call in inner] == ["barrier"]
    assert [call.op for call in outer] == ["barrier", "all_reduce"]


@pytest.mark.world_size(3, device="cpu")
def test_ranks_are_global_and_other_threads_count(with_comms, rank):
    group = dist.new_group([1, 2])
    with record_collectives() as calls:
        if rank:
            thread = threading.Thread(target=dist.broadcast, args=(torch.ones(1), 2, group))
            thread.start()
            thread.join()
    assert [(call.ranks, call.root) for call in calls] == [((1, 2), 2)] * bool(rank)


def test_a_sparse_tensor_counts_its_indices_and_values(with_comms):
    with record_collectives() as calls:
        dist.all_reduce((torch.arange(1000) < 2).float().to_sparse())
    assert [(call.shapes, call.nbytes) for call in calls] == [(((1000,),), 2 * (8 + 4))]


def test_the_function_that_is_left_out_has_the_name_that_the_check_looks_for(with_comms):
    assert assert_replicated.__code__.co_name in QUIET
    with record_collectives() as calls:
        assert_replicated(torch.ones(1))
    assert calls == []
