"""What fixtures share stays shared in a rank, and no value is stale. Every test here passes."""

import numpy as np
import pytest
import torch
import torch._dynamo  # an optimizer imports it: so that each rank need not
import torch.distributed as dist

from pytest_distgpu import once, run
from pytest_distgpu._core.large_values import LARGE


@pytest.fixture(scope="module")
def model():
    model = torch.nn.Linear(4, 4)
    model(torch.ones(4)).sum().backward()
    yield model
    assert model.training and model.bias.grad.sum() == 4


@pytest.fixture(scope="module")
def optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=1)


def assert_trains(model, optimizer):
    expected = model.bias - 1
    optimizer.step()
    assert torch.equal(model.bias, expected)
    model.eval().zero_grad()


def test_an_optimizer_trains_its_model(with_comms, optimizer, model):
    assert_trains(model, optimizer)


def test_also_if_ranks_ask_late_and_in_different_orders(with_comms, rank, request):
    if rank == 1:
        dist.barrier()
    names = ["model", "optimizer"] if rank else ["optimizer", "model"]
    assert_trains(**{name: request.getfixturevalue(name) for name in names})
    if rank == 0:
        dist.barrier()


@pytest.fixture(scope="module")
def counters(request):
    counters = torch.zeros(4), torch.zeros(LARGE), np.zeros(LARGE)

    class Hook:
        def pytest_runtest_logfinish(self):
            for counter in counters:
                counter += 1

    request.config.pluginmanager.register(hook := Hook())
    yield counters
    request.config.pluginmanager.unregister(hook)


@pytest.fixture(scope="module")
def view(counters):
    return counters[1][5:9]


@pytest.mark.parametrize("turn", range(2))
def test_a_change_is_seen_and_writes_stay_in_the_rank(with_comms, rank, counters, view, turn):
    for counter in counters:
        assert counter.min() == counter.max() == turn
        counter[:] = rank + 7
    dist.barrier()
    assert view[0] == counters[2][0] == rank + 7


@pytest.fixture
@once
def changed(counters):
    counters[1][0] = -1


def test_a_change_by_a_fixture_is_seen(with_comms, counters, changed):
    assert counters[1][0] == -1


def test_a_change_that_comes_too_late_is_refused(with_comms, counters, request):
    with pytest.raises(
        pytest.fail.Exception, match=r"'changed' .* changed the value of 'counters'"
    ):
        request.getfixturevalue("changed")


def test_arguments_and_results_of_run():
    def work(comms, weight, array):
        array += comms.rank
        (weight * 2).sum().backward()
        return weight, array

    weight = torch.zeros(LARGE, requires_grad=True)
    weight.grad = torch.ones(LARGE)
    results = run(work, world_size=2, args=(weight, weight.detach().numpy()))
    for rank, (copy, array) in enumerate(results):
        assert copy.min() == copy.max() == array.max() == rank
        assert copy.grad.min() == copy.grad.max() == 3
    assert not weight.any()
