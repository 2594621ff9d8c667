"""assert_partitioned names what is repeated or missing, and refuses what it could not check."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from pytest_distgpu import assert_partitioned, assert_replicated
from pytest_distgpu._parity import partitioned


def message_for(items, **options):
    with pytest.raises(AssertionError) as caught:
        assert_partitioned(items, **options)
    assert_replicated(str(caught.value), options.get("group"))
    return str(caught.value)


@pytest.mark.world_size(3)
def test_every_kind_of_fault_is_named_with_its_ranks(with_comms):
    items = [[0, 1, 1], [1, 2, 3], [3, 99]][with_comms.rank]
    assert message_for(torch.tensor(items, device=with_comms.device), of=range(11)) == (
        "the items are not partitioned among ranks 0, 1, 2\n"
        "  2 are repeated:\n"
        "    1  2 times on rank 0, and on rank 1\n"
        "    3  on ranks 1, 2\n"
        "  7 are missing:\n"
        "    4\n    5\n    6\n    7\n    8\n"
        "    and 2 more\n"
        "  1 is not in `of`:\n"
        "    99  on rank 2\n"
        "  the ranks hold 3 + 3 + 2 = 8 items, and `of` has 11"
    )
    order = ["a", "b", "c"][:: -1 if with_comms.rank else 1]
    assert "3 are missing:\n    'a'" in message_for([], of=order)


@pytest.mark.world_size(2)
def test_items_are_compared_by_value(with_comms):
    rank = with_comms.rank
    long = "é" * 100
    for pair in [
        (3, torch.tensor(3.0)),
        (np.int32(1), True),
        (Path("a/b"), "a/b"),
        ((1, "x"), (np.float64(1), "x")),
        (long, long),
    ]:
        assert "1 is repeated" in message_for([pair[rank]])
    for pair in [(1, "1"), (f"{long}a", f"{long}b"), (2**60, 2**60 + 1), ((1, 2), (2, 1))]:
        assert_partitioned(iter([pair[rank]]), of=set(pair))
    assert_partitioned(np.arange(4) if rank else [], of=torch.arange(4))


@pytest.mark.world_size(2)
def test_whole_samples_need_of_and_batches_never_pass(with_comms):
    dataset = TensorDataset(torch.arange(12.0).view(6, 2), torch.arange(6))
    sampler = DistributedSampler(dataset)
    assert_partitioned([dataset[index] for index in sampler], of=dataset)
    records = [{"id": index, "text": "same"} for index in range(6)]
    assert_partitioned([records[index] for index in sampler], of=records)

    overlapping = DataLoader([0, 1 + with_comms.rank], batch_size=2)
    for batches in (overlapping, torch.stack(list(overlapping)), [(next(iter(overlapping)),)]):
        with pytest.raises(TypeError, match="flatten the batches"):
            assert_partitioned(batches)
    assert "not in `of`" in message_for(overlapping, of=range(3))
    assert "0  on ranks 0, 1" in message_for(torch.cat(list(overlapping)))


@pytest.mark.world_size(4)
def test_only_the_group_takes_part(with_comms):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    assert_partitioned([with_comms.rank // 2], of=[0, 1], group=group)
    if with_comms.rank % 2:
        assert "'x'  on ranks 1, 3" in message_for(["x"], group=group)


@pytest.mark.world_size(2)
def test_bad_input_on_one_rank_is_refused_on_all(with_comms, monkeypatch):
    monkeypatch.setattr(partitioned, "_MOST_UNSIZED", 100)
    rank = with_comms.rank
    for items, of, kind, message in [
        ([object()] * rank, None, TypeError, "On rank 1, an item has the type object"),
        ("ab", None, TypeError, "`items` must be a collection.*not str"),
        ([rank], 2, TypeError, r"`of` must be a collection.*range\(n\), not int"),
        ([rank], [0, 1, 1], ValueError, "`of` repeats 1"),
        ([rank], [rank], ValueError, "Rank 0 and rank 1 gave different values for `of`"),
        ([], None, ValueError, "No rank has any item"),
        (itertools.count(), None, ValueError, "has not ended after 100 items"),
    ]:
        with pytest.raises(kind, match=message):
            assert_partitioned(items, of)


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="assert_partitioned needs an open default process"):
        assert_partitioned([1])
