import pytest

from pytest_distgpu.testcase import DistributedTestCase


def test_plain():
    pass


@pytest.mark.gpu
def test_gpu_gate():
    pass


@pytest.mark.world_size(2, 4)
def test_marked():
    pass


def test_by_fixture(with_comms):
    pass


def test_by_hook():
    pass


def test_by_early_plugin():
    pass


@pytest.mark.gpu(0)
def test_bad_gate():
    pass


class TestBadProperty(DistributedTestCase):
    @property
    def world_size(self):
        pytest.skip("no GPUs")

    def test_by_property(self):
        pass


class TestCase(DistributedTestCase):
    world_size = 4

    def test_by_class(self):
        pass
