"""A test that needs GPUs, and one that must not run under ASAN."""

import pytest


@pytest.mark.gpu
@pytest.mark.world_size(2)
def test_ranks(with_comms):
    assert with_comms.device.type == "cpu"


@pytest.mark.skip_if_asan
def test_asan():
    pass
