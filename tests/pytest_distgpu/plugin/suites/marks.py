"""Tests that get their size, or a reason to skip, in every way there is."""

import os

import pytest

from pytest_distgpu.testcase import DistributedTestCase


def size(n):
    assert os.environ.get("WORLD_SIZE") == (n and str(n))


@pytest.mark.world_size(1, 3)
def test_several(world_size, request):
    assert request.node.name == f"test_several[ws{world_size}]"


@pytest.mark.world_size([1, 2])
@pytest.mark.parametrize("n", [None, pytest.param(3, marks=pytest.mark.world_size(3))])
def test_param_wins(n, world_size):
    assert world_size == (n or world_size)


@pytest.mark.world_size(1)
class Base:
    def test_method(self):
        size(self.expected)


class TestInherits(Base):
    expected = 1

    @pytest.mark.world_size(3)
    def test_closer(self):
        size(3)


@pytest.mark.world_size(3)
class TestOverrides(Base):
    expected = 3


class TestAttribute:
    world_size = 3

    def test_with_comms(self, with_comms):
        size(3)

    def test_plain(self):
        size(None)


@pytest.mark.parametrize("world_size", [1, 3])
def test_parameter(with_comms, world_size):
    size(world_size)


def test_default(with_comms):
    size(2)


@pytest.mark.world_size(2, backend=" GLOO ", device="Cpu", timeout=60, check=False)
def test_spellings(with_comms):
    assert (with_comms.backend, with_comms.device.type) == ("gloo", "cpu")


@pytest.mark.requires_backend("gloo")
@pytest.mark.skip_if_asan
def test_gates_open():
    size(None)


@pytest.mark.requires_backend("xccl")
def test_backend_missing(with_comms):
    pass


@pytest.mark.gpu(64)
def test_gpus_missing():
    pass


@pytest.mark.skip
@pytest.mark.world_size(0)
def test_skip_comes_first():
    pass


class TestDisagrees:
    @pytest.fixture
    def world_size(self):
        return 3

    def test(self, with_comms, world_size):
        pass


def test_rank_alone(rank):
    pass


@pytest.mark.parametrize("x", [pytest.param(1, marks=pytest.mark.world_size(2, 3))])
def test_on_param(x):
    pass


@pytest.mark.world_size(2, 3)
class TestCase(DistributedTestCase):
    def test(self):
        pass
