"""The happens-before order of streams, and the bytes that tensors share."""

import itertools
import random
import weakref

import pytest

from pytest_distgpu._check.races import HOST, Order
from pytest_distgpu._check.regions import WHOLE, Region, overlap, region

READ, WRITE = False, True


class Storage:
    pass


@pytest.fixture
def order():
    return Order()


@pytest.fixture
def access(order):
    storage = Storage()
    return lambda stream, writes, part=WHOLE: order.access(stream, storage, part, writes, stream)


@pytest.mark.parametrize(
    ("first", "second", "race"),
    [(READ, READ, None), (READ, WRITE, "a"), (WRITE, READ, "a"), (WRITE, WRITE, "a")],
)
def test_a_race_needs_a_write(access, first, second, race):
    assert access("a", first) is None
    assert access("b", second) == race


def test_one_stream_is_in_order(access):
    assert [access("a", WRITE), access("a", WRITE)] == [None, None]


def test_every_stream_follows_the_host_but_the_host_follows_none(access):
    assert [access(HOST, WRITE), access("a", WRITE), access(HOST, READ)] == [None, None, "a"]


def test_an_event_orders_only_the_stream_that_waits(order, access):
    access("a", WRITE)
    order.wait("b", order.record("a"))
    assert [access("b", READ), access("c", READ)] == [None, "a"]


def test_an_event_does_not_cover_later_work(order, access):
    access("a", WRITE)
    event = order.record("a")
    access("a", WRITE)
    order.wait("b", event)
    assert access("b", READ) == "a"


def test_order_passes_through_a_third_stream(order, access):
    access("a", WRITE)
    order.wait("b", order.record("a"))
    order.wait("c", order.record("b"))
    assert access("c", WRITE) is None


def test_what_the_host_waited_for_comes_before_every_stream(order, access):
    access("a", WRITE)
    order.wait(HOST, order.record("a"))
    assert access("new", WRITE) is None


def test_synchronize_waits_for_all(order, access):
    access("a", READ)
    access("b", READ)
    order.synchronize()
    assert access("c", WRITE) is None


def test_parts_of_one_storage_are_apart(access):
    access("a", WRITE, Region(0, 8))
    assert [access("b", WRITE, Region(8, 8)), access("b", READ, Region(7, 1))] == [None, "a"]


def test_a_storage_is_forgotten_once_its_accesses_are_over(order):
    storage = Storage()
    order.access("a", storage, WHOLE, WRITE, "")
    assert order.is_in_use(storage)
    order.wait(HOST, order.record("a"))
    order.access(HOST, storage, WHOLE, READ, "")
    assert not order.is_in_use(storage)


def test_a_storage_is_not_kept_alive(order):
    storage = Storage()
    order.access("a", storage, WHOLE, WRITE, "")
    reference = weakref.ref(storage)
    del storage
    assert reference() is None


def test_overlap_agrees_with_a_list_of_the_bytes():
    draw = random.Random(0)

    def tensor():
        shape = [draw.choice([0, 1, 2, 2, 3, 3, 4, 4]) for _ in range(draw.randrange(4))]
        strides = [draw.choice([0, 1, 2, 3, 5, 8, 12]) for _ in shape]
        offset, itemsize = draw.randrange(12), draw.choice([1, 2, 4])
        covered = {
            (offset + sum(i * s for i, s in zip(index, strides, strict=True))) * itemsize + byte
            for index in itertools.product(*map(range, shape))
            for byte in range(itemsize)
        }
        return region(offset, shape, strides, itemsize), covered

    for _ in range(3000):
        (a, bytes_of_a), (b, bytes_of_b) = tensor(), tensor()
        assert overlap(a, b) == bool(bytes_of_a & bytes_of_b), (a, b)


def test_columns_of_a_tall_matrix_are_compared_exactly():
    rows = 10**9
    first, second = (region(column, [rows], [2], 4) for column in (0, 1))
    assert not overlap(first, second)
    assert overlap(second, region(2 * rows - 2, [2], [1], 4))
