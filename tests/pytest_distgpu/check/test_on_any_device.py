"""The check on whatever the machine has: GPU tensors and NCCL where it can, else gloo."""

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import RankFailure, record_collectives, run

pytestmark = pytest.mark.distgpu  # for `-m`: a test that calls run() does not get it from us


def failure(body):
    with pytest.raises(RankFailure) as raised:
        run(body, world_size=2, timeout=60)
    return str(raised.value)


def ones(comms, size=1, **options):
    return torch.ones(size, device=comms.device, **options)


@pytest.mark.world_size(2, strict=True)
def test_sound_calls_are_recorded_and_raise_no_alarm(with_comms, rank):
    total, received = ones(with_comms), ones(with_comms)
    with record_collectives() as calls:
        dist.all_reduce(total, async_op=True).wait()
        exchange = [
            dist.P2POp(dist.isend, total, 1 - rank),
            dist.P2POp(dist.irecv, received, 1 - rank),
        ]
        for work in dist.batch_isend_irecv(exchange):
            work.wait()
    assert received.item() == 2
    assert [call.op for call in calls] == ["all_reduce", "send", "recv"]


def test_a_mismatch_is_named():
    def body(comms):
        dist.all_reduce(ones(comms, dtype=torch.int32 if comms.rank else torch.float32))

    assert "float32 on rank 0 against int32 on rank 1" in failure(body)


def test_an_all_reduce_against_a_barrier_is_named():
    def body(comms):
        dist.all_reduce(ones(comms))
        dist.barrier() if comms.rank else dist.all_reduce(ones(comms))

    first_line = failure(body).splitlines()[0]
    assert "all_reduce" in first_line and "barrier" in first_line


def test_a_call_that_a_finished_rank_never_made_is_named():
    def body(comms):
        for _ in range(2 - comms.rank):
            dist.all_reduce(total := ones(comms))
            total.item()

    assert "rank 0 waits in all_reduce for rank 1, which has finished" in failure(body)


def test_a_failed_rank_is_the_cause_although_its_peer_waits():
    def body(comms):
        dist.all_reduce(total := ones(comms))
        assert total.item() == 2 + comms.rank
        dist.all_reduce(total)
        total.item()

    assert failure(body).startswith("rank 1: AssertionError")
