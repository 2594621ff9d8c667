"""Opens a file on import, and reads its first byte."""

import pytest
from threaded import multiply_on_two_threads

FILE = open("data", "rb", buffering=0)  # noqa: SIM115
FILE.read(1)


@pytest.mark.world_size(2, timeout=60)
def test_reads_on(with_comms, rank):
    multiply_on_two_threads()
    assert FILE.read() == b"bc"
