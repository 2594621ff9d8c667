import pytest


def test_imports():
    from pytest_distgpu import Comms, record_collectives, run, testcase

    assert all(map(callable, (Comms, record_collectives, run, testcase.DistributedTestCase)))


@pytest.mark.world_size(2, 4)
def test_marked():
    pass


@pytest.mark.xfail
def test_by_fixture(with_comms):
    pass


@pytest.mark.skip
def test_skipped(with_comms):
    pass


@pytest.mark.skip_if_asan
def test_gate():
    pass
