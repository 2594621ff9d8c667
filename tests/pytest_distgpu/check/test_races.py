"""The happens-before order of streams, and the bytes that tensors share."""

import itertools
import random
import weakref

import torch

from pytest_distgpu._check.regions import WHOLE, Region, overlap, region
from pytest_distgpu._check.storage_uses import StorageUses, Use
from pytest_distgpu._check.stream_order import HOST, StreamOrder

A, B, C = range(3)


def test_an_event_orders_only_the_stream_that_waits_and_covers_no_later_work():
    order = StreamOrder()
    event = order.record(A, 1)
    order.record(A, 2)
    order.wait(B, event)
    assert [order.last_tick_followed(stream, A) for stream in (B, C, HOST)] == [1, 0, 0]


def test_order_passes_through_a_third_stream():
    order = StreamOrder()
    order.wait(B, order.record(A, 1))
    order.wait(C, order.record(B, 2))
    assert order.last_tick_followed(C, A) == 1


def test_what_the_host_waited_for_comes_before_every_stream():
    order = StreamOrder()
    order.wait(HOST, order.record(A, 1))
    assert order.last_tick_followed(C, A) == 1


def in_use(writes, part=WHOLE):
    uses, storage = StorageUses(), torch.UntypedStorage(16)
    uses.add(storage, Use(A, 1, part, writes, None, "call"))
    return uses, storage


def test_a_race_needs_a_write_to_the_same_bytes():
    for first, second, start in itertools.product((False, True), (False, True), (7, 8)):
        uses, storage = in_use(first, Region(0, 8))
        found = uses.racing(storage, Region(start, 1), second, lambda use: False)
        assert bool(found) == ((first or second) and start == 7)


def test_a_use_ends_with_the_wait_for_it():
    uses, _storage = in_use(True)
    uses.drop({A: 0, B: 1})
    assert uses.busy
    uses.drop({A: 1})
    assert not uses.busy


def test_a_storage_is_not_kept_alive():
    uses, storage = in_use(True)
    reference = weakref.ref(storage)
    del storage
    assert reference() is None
    assert not uses.busy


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
