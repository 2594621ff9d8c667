"""Subtests that end differently on different ranks."""

import pytest

from pytest_distgpu.testcase import DistributedTestCase


def test_fixture(with_comms, subtests, rank):
    for i in range(3):
        with subtests.test(i=i):
            assert (i, rank) != (1, 1)
            if i == 2:
                pytest.skip("no")


class TestCase(DistributedTestCase):
    def test(self):
        for i in range(2):
            with self.subTest(i=i):
                self.assertNotEqual((i, self.rank), (0, 1))


def test_two_errors(with_comms, subtests, rank):
    with subtests.test():
        raise [KeyError, ValueError][rank]


def test_victim(with_comms, subtests, rank):
    assert rank == 0
    with subtests.test():
        with_comms.group.barrier().wait()
