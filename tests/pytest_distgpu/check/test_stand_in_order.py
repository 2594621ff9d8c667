"""What NCCL puts in order has the right values on gloo in its place, and races on gloo itself."""

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import RankFailure, run

scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
ENDS = {
    "a later wait": lambda x: dist.all_reduce(x, async_op=True).wait(),
    "a later future": lambda x: dist.all_reduce(x, async_op=True).get_future().wait(),
    "a blocking call": dist.all_reduce,
    "a barrier": lambda x: dist.barrier(),
    "synchronize": lambda x: torch.get_device_module(x.device).synchronize(),
}


def scatter_and_drop_the_handle(comms, end):
    """gloo would write this output only in the handle's own wait()."""
    part, whole, other = (torch.full((size,), 1.0, device=comms.device) for size in (2, 4, 1))
    scatter(part, whole, async_op=True)
    ENDS[end](other)
    assert part.tolist() == [2, 2]


def test_a_call_has_ended_once_a_later_one_has(with_comms):
    for end in ENDS:
        scatter_and_drop_the_handle(with_comms, end)


def test_calls_on_one_tensor_run_in_turn(with_comms):
    x = torch.ones(100_000, device=with_comms.device)
    for work in [dist.all_reduce(x, async_op=True) for _ in range(3)]:
        work.wait()
    assert x.eq(8).all()


def test_a_message_outlives_its_handle(with_comms, rank):
    x = torch.ones(1, device=with_comms.device) * rank
    dist.isend(x + 1, 0) if rank else dist.recv(x, 1)
    dist.barrier()
    assert rank or x.item() == 2


@pytest.mark.parametrize("end", ["a barrier", "synchronize"])
def test_on_gloo_only_its_own_wait_ends_a_reduce_scatter(end):
    with pytest.raises(RankFailure, match=r"^missing wait\(\): .* reads the output"):
        run(scatter_and_drop_the_handle, world_size=2, args=(end,), backend="gloo")


def test_on_gloo_only_a_barrier_follows_earlier_calls():
    def body(comms):
        dist.all_reduce(x := torch.ones(1), async_op=True)
        dist.barrier()
        x.sum()
        dist.all_reduce(x, async_op=True)
        dist.all_reduce(torch.ones(1))
        x.mean()

    with pytest.raises(RankFailure, match=r"(?s)^missing wait\(\).*The access, mean"):
        run(body, world_size=2, backend="gloo")
