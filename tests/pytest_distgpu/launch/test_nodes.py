"""`nodes=`: one machine plays several."""

import multiprocessing.util
import os
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fsdp_lite import FSDP, ShardingStrategy
from pytest_distgpu import record_collectives, run, run_script
from pytest_distgpu._core.environment import NodeLayout
from pytest_distgpu._launch import seats

CACHE = Path(tempfile.gettempdir(), "downloaded")  # on import, as such paths often are
VARIABLES = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK", "GROUP_WORLD_SIZE")


@pytest.mark.world_size(4, nodes=(3, 1), device="cpu")
def test_each_rank_has_the_variables_of_its_node(with_comms):
    local_rank, size, node = [(0, 3, 0), (1, 3, 0), (2, 3, 0), (0, 1, 1)][with_comms.rank]
    assert [int(os.environ[name]) for name in VARIABLES] == [local_rank, size, node, node, 2]
    assert (with_comms.local_rank, with_comms.node) == (local_rank, node)
    assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(dist.get_rank()), "4")


@pytest.mark.world_size(4, nodes=2, device="cpu")
def test_each_node_has_its_own_disk_and_all_share_tmp_path(with_comms, tmp_path):
    if with_comms.rank == 0:
        CACHE.touch()
        (tmp_path / "saved").touch()
    dist.barrier()
    assert str(CACHE.parent) == os.environ["TMPDIR"]
    assert CACHE.exists() == (with_comms.node == 0)
    assert (tmp_path / "saved").exists()


@pytest.mark.world_size(4, nodes=2)
def test_hybrid_shard_shards_within_nodes_and_replicates_between_them(with_comms):
    module = torch.nn.Linear(4, 4, device=with_comms.device)
    model = FSDP(module, sharding_strategy=ShardingStrategy.HYBRID_SHARD)
    with record_collectives() as calls:
        model(torch.ones(1, 4, device=with_comms.device)).sum().backward()
    within = (2 * with_comms.node, 2 * with_comms.node + 1)
    between = (with_comms.local_rank, with_comms.local_rank + 2)
    assert {call.ranks for call in calls} == {within, between}


def test_a_node_leaves_room_for_sockets():
    def lengths(comms):
        return len(multiprocessing.util.get_temp_dir()), len(tempfile.gettempdir())

    plain = len(tempfile.gettempdir())
    for sockets, disk in run(lengths, world_size=2, nodes=2, device="cpu"):
        assert sockets <= plain + len("/pymp-12345678")
        assert disk <= plain + 21


def test_run_and_run_script_take_it_and_remove_the_disks(tmp_path):
    def place(comms):
        return comms.node, comms.local_rank, tempfile.gettempdir()

    places = run(place, world_size=2, nodes=2, device="cpu")
    assert [found[:2] for found in places] == [(0, 0), (1, 0)]
    assert not any(os.path.exists(disk) for *_, disk in places)
    (script := tmp_path / "node.py").write_text("import os; print(os.environ['NODE_RANK'])")
    outputs = run_script(script, world_size=3, nodes=[1, 2], device="cpu")
    assert [output.stdout for output in outputs] == ["0\n", "1\n", "1\n"]


@pytest.mark.parametrize(
    "leased, nodes, shares",
    [
        ("4,5,6,7", (2, 2), ["4,5", "6,7"]),
        ("4,5,6,7", (3, 1), ["4,5,6", "7"]),
        ("a,b,c,d", (1, 1), ["a,b", "c,d"]),
        ("3", (2, 2), ["3", "3"]),
        ("", (1, 1), ["", ""]),
    ],
)
def test_each_node_sees_its_share_of_the_leased_gpus(tmp_path, leased, nodes, shares):
    layouts = dict.fromkeys(seat.layout for seat in seats.assign(NodeLayout(0, sum(nodes)), nodes))
    visible = {"CUDA_VISIBLE_DEVICES": leased}
    given = [seats.equip_node(node, sum(nodes), str(tmp_path), visible) for node in layouts]
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables in given] == shares


@pytest.mark.parametrize(
    "nodes, words",
    [
        (3, "nodes=3 does not divide 4 ranks: use a count that does, or a tuple"),
        (8, "nodes=8 does not divide 4 ranks"),
        ((1, 2), r"nodes=\(1, 2\) holds 3 ranks, but the world has 4"),
        ((4, 0), "a node's size in nodes is 0: use an int of 1 or more"),
        ((), r"nodes is \(\)"),
        ("2", "nodes is '2': use an int"),
    ],
)
def test_nodes_that_do_not_fit_are_refused(nodes, words):
    with pytest.raises(ValueError, match=words):
        run(print, world_size=4, nodes=nodes)
