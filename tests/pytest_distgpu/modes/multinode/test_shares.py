"""Which nodes run which ranks."""

import itertools
import json

import pytest

from pytest_distgpu._modes.multinode.cluster.messages import Machine
from pytest_distgpu._modes.multinode.cluster.shares import divide, pool


def machines_with(offers):
    return [Machine("", "", tuple(map(str, range(n))), ("gloo",), False) for n in offers]


@pytest.mark.parametrize(
    "world_size, gpus, offers, expected",  # node: ranks, GPUs
    [
        (5, 0, [0, 0], {0: (3, 0), 1: (2, 0)}),
        (2, 0, [8, 8, 8], {0: (1, 0), 1: (1, 0)}),
        (8, 8, [8, 8], {0: (8, 8)}),
        (12, 12, [8, 8, 8], {0: (6, 6), 1: (6, 6)}),
        (2, 2, [2, 8], {0: (2, 2)}),
        (4, 4, [2, 8], {1: (4, 4)}),
        (9, 9, [2, 0, 8], {0: (2, 2), 2: (7, 7)}),
        (8, 2, [1, 1], {0: (4, 1), 1: (4, 1)}),
        (2, 16, [8, 8], {0: (1, 8), 1: (1, 8)}),
    ],
)
def test_examples(world_size, gpus, offers, expected):
    shares = divide(world_size, gpus, offers)
    assert {share.node: (share.ranks, share.gpus) for share in shares} == expected


def test_whatever_the_pool_allows_is_divided_among_the_fewest_nodes():
    for offers, size in itertools.product(itertools.product(range(4), repeat=3), range(1, 8)):
        for gpus in range(1, len(pool(machines_with(offers), size).gpus) + 1):
            shares = divide(size, gpus, offers)
            ranks = [s.first_rank + local for s in shares for local in range(s.ranks)]
            assert ranks == list(range(size))
            assert sum(share.gpus for share in shares) == gpus
            assert all(share.ranks and 0 < share.gpus <= offers[share.node] for share in shares)
            assert gpus != size or all(share.gpus == share.ranks for share in shares)
            fewer = itertools.combinations(offers, len(shares) - 1)
            assert all(sum(chosen) < gpus for chosen in fewer)


def test_the_pool_has_what_every_machine_has():
    one = Machine("", "", ("a", "b"), ("gloo", "nccl"), False)
    other = Machine("", "", ("c",), ("gloo",), True)
    found = pool([one, other], 2)
    assert (len(found.gpus), found.backends, found.asan) == (3, {"gloo"}, True)
    assert len(pool([one, other], 1).gpus) == 2


def test_three_nodes_with_made_up_gpus(make_suite, run_nodes):
    """Only the count is made up: leases, ranks and groups are real. Node 0 has none."""
    conftest = """
        import os
        from pytest_distgpu._launch.devices import choice, inventory
        tokens = [[], ["0"], ["1", "2"]][int(os.environ["NODE"])]
        inventory.take = lambda: choice.Inventory(tuple(choice.Gpu(t, t) for t in tokens))
    """
    tests = """
        import json, os, pytest, torch.distributed as dist

        @pytest.mark.gpu
        @pytest.mark.world_size(2, 3, 4)
        def test_it():
            dist.init_process_group("gloo")
            names = "NODE", "GROUP_RANK", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES"
            seen = [None] * dist.get_world_size()
            dist.all_gather_object(seen, " ".join(os.environ[name] for name in names))
            print(json.dumps(seen))

        @pytest.mark.gpu(1)
        def test_in_process():
            pass
    """
    suite = make_suite({"conftest.py": conftest, "test_it.py": tests})
    runs = run_nodes(suite, nodes=3, torchrun=False)
    leader = runs[0]
    assert [run.code for run in runs] == [0, 0, 0], leader.output

    def seen(size):
        return json.loads(leader[f"test_it[ws{size}]"].sections["Captured stdout rank 0 call"])

    assert seen(2) == ["2 0 0 1,2", "2 0 1 1,2"]
    assert seen(3) == ["1 0 0 0", "2 1 0 1,2", "2 1 1 1,2"]
    assert "needs 4 GPUs, found 3" in leader["test_it[ws4]"].text
    assert "needs 1 GPU, found 0" in leader["test_in_process"].text
