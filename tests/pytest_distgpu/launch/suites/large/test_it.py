"""Large values reach ranks through a file that they map."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import once, run

SIZE = 10_000_000  # floats, so 40 MB
PICKLED = []


class Counted:
    def __reduce__(self):
        PICKLED.append(True)
        return Counted, ()


@pytest.fixture(scope="module")
def big():
    tensor = torch.ones(SIZE)
    parts = {"array": np.ones(SIZE, "float32"), "text": "x" * 1_000_000, "counted": Counted()}
    return {"tensor": tensor, "view": tensor[5:9], "layer": torch.nn.Linear(1024, 1024), **parts}


def own_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if "RssAnon" in line) / 1024


@pytest.fixture
def before():
    return own_megabytes()


@pytest.mark.parametrize("turn", range(2))
def test_writes_stay_in_the_rank(with_comms, big, tmp_path, turn):
    for value in (big["tensor"], big["array"]):
        assert value.min() == value.max() == 1
        value[::1000] = with_comms.rank + 2
        dist.barrier()
        assert value[0] == value[-1000] == with_comms.rank + 2
    assert len(big["text"]) == 1_000_000


def test_a_rank_holds_no_copy(with_comms, before, request):
    big = request.getfixturevalue("big")
    assert big["tensor"].min() == big["array"].min() == 1
    assert own_megabytes() - before < 10


def test_tensors_are_ordinary_ones(with_comms, big):
    big["tensor"][5] = 7
    assert big["view"][0] == 7
    assert big["tensor"].resize_(SIZE + 1)[:SIZE].sum() == SIZE + 6
    big["layer"](torch.ones(1024)).sum().backward()
    big["layer"].weight.untyped_storage().resize_(0)


def test_it_was_pickled_once(big):
    assert len(PICKLED) == 1
    assert big["tensor"].max() == big["array"].max() == 1
    big["array"][0] = 3


def test_a_change_by_a_plain_test_is_seen(with_comms, big):
    assert big["array"][0] == 3


@pytest.fixture
@once
def changed(big):
    big["array"][0] += 1


@pytest.mark.parametrize("value", [4, 5])
def test_a_change_by_a_fixture_is_seen(with_comms, big, changed, value):
    assert big["array"][0] == value


def test_ranks_that_ask_at_different_times_get_one_value(with_comms, request):
    if with_comms.rank == 1:
        dist.barrier()
    assert request.getfixturevalue("big")["array"][0] == 5
    request.getfixturevalue("changed")
    if with_comms.rank == 0:
        dist.barrier()


@pytest.fixture(scope="class")
def changed_for_a_while(big):
    big["array"][1] = 8
    yield
    big["array"][1] = 1


class TestChanged:
    def test_a_plain_test_sets_a_fixture_up(self, changed_for_a_while, big):
        assert big["array"][1] == 8

    def test_its_change_is_seen(self, with_comms, big):
        assert big["array"][1] == 8


def test_what_its_teardown_changed_is_seen(with_comms, big):
    assert big["array"][1] == 1


def test_arguments_and_results_of_run():
    def work(comms, tensor, array):
        mapped = own_megabytes()
        tensor += comms.rank
        return tensor, array + comms.rank, own_megabytes() - mapped

    given = torch.zeros(SIZE, dtype=torch.int32), np.zeros(SIZE, "int8")
    for rank, (tensor, array, copied) in enumerate(run(work, world_size=2, args=given)):
        assert tensor.min() == tensor.max() == array.min() == array.max() == rank
        assert tensor.resize_(SIZE + 1).dtype == torch.int32 and array.flags.writeable
        assert copied > 30  # only on writing
    assert not given[0].any()
