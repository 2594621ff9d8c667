import os
from pathlib import Path

import pytest


@pytest.mark.world_size(1, device="cpu")
def test_sound():
    pass


def test_spoil_leases_and_the_template():
    os.makedirs(os.environ["DISTGPU_LEASE_DIR"], exist_ok=True)
    os.chmod(os.environ["DISTGPU_LEASE_DIR"], 0o777)
    Path("broken").touch()


@pytest.mark.gpu
def test_lease():
    pass


@pytest.mark.world_size(1, device="cpu")
def test_template():
    pass


def test_after():
    pass
