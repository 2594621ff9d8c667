"""torch.nn.init on a ShardedTensor."""

import math
from functools import partial

import pytest
import torch
from torch.nn import init
from torch.testing import assert_close

from fsdp_lite import Partial, ProcessMesh, Replicate, Shard, consistent_init, sharded_tensor
from pytest_distgpu import record_collectives

pytestmark = pytest.mark.cpu_suffices

WITHOUT_FANS = [
    partial(init.uniform_, a=10, b=20),
    partial(init.normal_, mean=10, std=5),
    partial(init.trunc_normal_, a=-1, b=1),
    partial(init.trunc_normal_, a=1.5, b=2),  # a narrow range takes another path in torch
    partial(init.constant_, val=3),
    init.zeros_,
    init.ones_,
]
INITS = [
    *WITHOUT_FANS,
    partial(init.kaiming_uniform_, a=0.5),
    partial(init.kaiming_uniform_, mode="fan_out", nonlinearity="relu"),
    init.kaiming_normal_,
    partial(init.xavier_uniform_, gain=2),
    init.xavier_normal_,
]


def empty(comms, ranks, placements, *size):
    return sharded_tensor.empty(
        ProcessMesh(ranks), *size, placements=placements, device=comms.device
    )


@pytest.mark.parametrize(
    ("ranks", "placements"),
    [
        pytest.param([0], [Shard(0)], marks=pytest.mark.world_size(1), id="one"),
        pytest.param([0, 1], [Shard(1)], marks=pytest.mark.world_size(2), id="columns"),
        pytest.param([2, 1], [Shard(0)], marks=pytest.mark.world_size(3), id="left-out"),
        pytest.param([3, 2, 1, 0], [Shard(0)], marks=pytest.mark.world_size(4), id="empty-shard"),
        pytest.param(
            [[0, 1], [2, 3]], [Replicate(), Shard(2)], marks=pytest.mark.world_size(4), id="2d"
        ),
    ],
)
def test_consistent_init_equals_one_process(with_comms, ranks, placements):
    tensor = empty(with_comms, ranks, placements, 5, 3, 3)
    for initialise in INITS:
        torch.manual_seed(7)
        expected = initialise(torch.empty(5, 3, 3, device=with_comms.device))
        next_draw = torch.rand(1, device=with_comms.device)
        torch.manual_seed(7)
        with consistent_init():
            assert initialise(tensor) is tensor
        assert torch.equal(tensor.full_tensor(), expected), initialise
        assert torch.rand(1, device=with_comms.device) == next_draw


def test_consistent_init_follows_rank_0_when_seeds_differ(with_comms):
    tensor = empty(with_comms, [0, 1], [Shard(0)], 6, 5)
    torch.manual_seed(0)
    expected = [torch.empty(6, 5, device=with_comms.device).normal_() for _ in range(2)]
    torch.manual_seed(with_comms.rank)
    with consistent_init():
        found = [init.normal_(tensor).full_tensor() for _ in range(2)]
    assert_close(found, expected, rtol=0, atol=0)
    own = init.normal_(tensor).full_tensor()
    assert not torch.equal(own[:3], own[3:])


def test_consistent_init_takes_a_generator_and_ends_with_its_block(with_comms):
    def generator():
        return torch.Generator(with_comms.device).manual_seed(3)

    tensor = empty(with_comms, [0, 1], [Shard(0)], 4, 5)
    expected = torch.empty(4, 5, device=with_comms.device).uniform_(generator=generator())
    with pytest.raises(KeyError), consistent_init():
        with consistent_init():
            pass
        assert_close(init.uniform_(tensor, generator=generator()).full_tensor(), expected)
        raise KeyError
    assert not torch.equal(init.uniform_(tensor, generator=generator()).full_tensor(), expected)


@pytest.mark.world_size(3)
def test_shards_differ_though_the_ranks_share_a_seed(with_comms):
    tensor = empty(with_comms, [0, 1, 2], [Shard(0)], 4, 9)  # the last shard is empty
    for initialise in WITHOUT_FANS[:4]:
        found = []
        for seed in (0, 0, 1):
            torch.manual_seed(seed)
            found.append(initialise(tensor).full_tensor())
        assert torch.equal(found[0], found[1]), initialise
        assert not torch.equal(found[0], found[2]), initialise
        assert not torch.equal(*found[0].chunk(2)), initialise
    with record_collectives() as records:
        init.kaiming_uniform_(tensor)
    assert not records


def test_fans_come_from_the_whole_shape(with_comms):
    for dim in range(2):
        tensor = empty(with_comms, [0, 1], [Shard(dim)], 200, 300)
        for initialise, std in [
            (init.kaiming_uniform_, math.sqrt(2 / 300)),
            (partial(init.kaiming_normal_, mode="fan_out"), math.sqrt(2 / 200)),
            (init.xavier_uniform_, math.sqrt(2 / 500)),
            (init.xavier_normal_, math.sqrt(2 / 500)),
        ]:
            assert initialise(tensor).full_tensor().std().item() == pytest.approx(std, rel=0.03)


@pytest.mark.world_size(4)
def test_replicas_stay_equal(with_comms):
    tensor = empty(with_comms, [[3, 0], [1, 2]], [Shard(0), Replicate()], 6, 4)
    for initialise in INITS:
        local = initialise(tensor).local_shards()[0].tensor
        everyone = [torch.empty_like(local) for _ in range(4)]
        torch.distributed.all_gather(everyone, local)
        assert torch.equal(everyone[3], everyone[0]), initialise
        assert torch.equal(everyone[1], everyone[2]), initialise
    assert not torch.equal(everyone[0], everyone[1])


def test_refusals_reach_every_rank_before_any_collective(with_comms):
    terms = empty(with_comms, [0, 1], [Partial()], 4, 4)
    lopsided = empty(with_comms, [0, 1], [Shard(0)], 1, 4)
    with record_collectives() as records:
        for initialise in INITS:
            with pytest.raises(ValueError, match=r"Partial.*reshard\(\[Replicate\(\)\]\)"):
                initialise(terms)
        with pytest.raises(RuntimeError, match="from=2"):
            init.uniform_(lopsided, 2, 1)
        with pytest.raises(RuntimeError, match="std"), consistent_init():
            init.normal_(lopsided, std=-1)
        with pytest.raises(RuntimeError, match="Long"):
            init.normal_(torch.zeros_like(lopsided, dtype=torch.int64))
        with pytest.raises(ValueError, match="fewer than 2 dimensions"):
            init.kaiming_uniform_(empty(with_comms, [0, 1], [Shard(0)], 4))
        for initialise in [init.orthogonal_, init.eye_]:
            with pytest.raises(NotImplementedError, match="ShardedTensor does not support"):
                initialise(lopsided)
    assert not records
