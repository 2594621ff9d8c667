"""Values arrive whole, whatever their size."""

import contextlib
import pickle
import threading
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pytest_distgpu._core import pickling
from pytest_distgpu._core.large_values import LARGE, ValueFile


@pytest.fixture(params=[16, LARGE], ids=["small", "large"])
def size(request):
    return request.param


@pytest.fixture
def file():
    with contextlib.closing(ValueFile()) as file:
        yield file


@pytest.fixture
def carry(file):
    return lambda value: pickle.loads(pickling.dumps(value, "it", "Do so.", large=file.path))


def test_views_of_a_tensor_share_its_memory(carry, size):
    whole = torch.zeros(size)
    parts = whole, whole[3:9:2], whole.view(torch.int32), whole.numpy()[::-1], nn.Parameter(whole)
    copy, view, bits, array, parameter = carry(parts)
    copy[5] = 1
    assert (view[1], bits[5], array[-6], parameter[5], whole[5]) == (1, 0x3F800000, 1, 1, 0)


def test_views_of_an_array_share_its_memory(carry, size):
    whole = np.zeros((size, 2))
    copy, column, tensor = carry((whole, whole[1:, 1], torch.from_numpy(whole[1:])))
    tensor[0, 1] = 7
    assert (copy[1, 1], column[0], whole[1, 1]) == (7, 7, 0)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.slices(48), min_size=1, max_size=4), st.integers(0, 4))
def test_any_slices_overlap_as_they_did(slices, cut):
    whole = np.arange(48, dtype="int16")
    views = [whole[one] for one in slices]
    copies = pickle.loads(pickling.dumps(views, "it", ""))
    for some in (views, copies):
        for number, view in enumerate(some[:cut]):
            view += 100 + number
    assert [copy.tolist() for copy in copies] == [view.tolist() for view in views]
    assert all(copy.flags.aligned for copy in copies)


def test_tensors_are_ordinary_ones(carry, size):
    first, second = carry((torch.ones(size), torch.ones(size)))
    first.untyped_storage().resize_(0)
    assert second.resize_(size + 1)[:size].sum() == size


ARRAYS = [
    np.asfortranarray(np.arange(6).reshape(2, 3)),
    np.broadcast_to(np.arange(3), (2, 3)),
    np.array(1.5),
    np.zeros((0, 2)),
    np.array(["2020-01-01"], "datetime64[D]"),
    np.array([(1, "a")], [("n", ">i4"), ("s", "U1")]),
    np.array([{}, None]),
    np.ma.masked_equal([1, 2], 2),
]


@pytest.mark.parametrize("array", ARRAYS, ids=range(len(ARRAYS)))
def test_kinds_of_array(carry, array):
    def facts(one):
        return type(one), one.tolist(), one.dtype, one.shape, one.flags.writeable

    assert facts(carry(array)) == facts(array)


TENSORS = {
    "empty": lambda: torch.zeros(0, 2),
    "bfloat16": lambda: torch.ones(3, dtype=torch.bfloat16),
    "uint16": lambda: torch.ones(3, dtype=torch.uint16),
    "conjugate": lambda: torch.tensor([1j]).conj(),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "meta": lambda: torch.ones(3, device="meta"),
}


@pytest.mark.parametrize("kind", TENSORS)
def test_kinds_of_tensor(carry, kind):
    torch.testing.assert_close(carry(TENSORS[kind]()), TENSORS[kind]())


def test_gradients_travel_and_stay_views_of_their_bucket(carry, size):
    bucket, layer = torch.ones(size), nn.Linear(2, 1)
    layer.weight.grad = bucket[:2].view(1, 2)
    layer, bucket = carry((layer, bucket))
    bucket *= 3
    assert (layer.weight.grad.tolist(), layer.bias.grad) == ([[3, 3]], None)


@pytest.mark.parametrize("how", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_is_named(carry, how):
    def halve(tensor): ...

    layer = nn.Linear(2, 1)
    handle = getattr(layer.bias, how)(halve)
    with pytest.raises(ValueError, match=r"(?s)\['bias'\]\): its hook .*halve cannot be sent"):
        carry(layer)
    handle.remove()
    assert carry(layer).bias == layer.bias


def test_a_hook_that_is_marked_as_dispensable_is_dropped(carry):
    tensor = torch.ones(1, requires_grad=True)
    tensor.register_hook(torch.utils.hooks.unserializable_hook(lambda gradient: None))
    assert carry(tensor) == 1


def test_backward_fails_where_it_would_have_reached_a_tensor_that_travelled(carry):
    layer = nn.Linear(2, 1)
    loss = layer(torch.ones(2)).sum()
    carry(loss).backward()
    copy, _ = carry((loss, layer))
    assert carry(copy) == loss
    with pytest.raises(RuntimeError, match="computed in another process"):
        (2 * copy).backward()


def test_an_optimizer_keeps_its_hooks_and_its_scheduler(carry):
    weight, steps = nn.Parameter(torch.ones(1)), []
    weight.grad = torch.ones(1)
    optimizer = torch.optim.SGD([weight], lr=1)
    optimizer.register_step_post_hook(lambda *_, steps=steps: steps.append(1))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    weight, optimizer, scheduler, steps = carry((weight, optimizer, scheduler, steps))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            optimizer.step()
            scheduler.step()
    assert (weight.item(), steps) == (-0.5, [1, 1])


def test_operators(carry):
    aten = torch.ops.aten
    named = [torch.ops, aten, aten.add, aten.add.Tensor, aten.relu.default, torch.backends.cudnn]
    assert all(a is b for a, b in zip(carry(named), named, strict=True))


def test_a_file_that_is_used_again_is_never_stale(carry):
    values = [torch.zeros(LARGE), np.zeros(LARGE), "x" * LARGE]
    first = carry(values)
    values[0].numpy()[-1] = values[1][0] = 1  # unknown to torch's version counter
    second = carry(values[::-1])[::-1]
    third = carry(values)
    assert (first[0].sum(), first[1].sum()) == (0, 0)
    for copy in (second, third):
        assert (copy[0].sum(), copy[1].sum(), copy[2]) == (1, 1, values[2])


def test_later_parcels_share_with_earlier_ones():
    sender, receiver = pickling.Sender(), pickling.Receiver()

    def send(value):
        sender.add(value, "it", "")
        return receiver.unpack(sender.pack(None))[0]

    whole, shared = np.zeros(64), []
    half, first = send((whole[:32], shared))
    part, second = send((whole[3:5], shared))
    part[0] = 1
    assert (half[3], first is second) == (1, True)
    with pytest.raises(pickle.PicklingError, match="already have a part of its memory"):
        send(whole)


def test_what_cannot_be_pickled_is_named(carry):
    with pytest.raises(ValueError, match=r"it cannot .* lock .*\(at \[0\] -> \['a'\]\).* Do so"):
        carry([{"a": threading.Lock()}])
