"""A second file that imports that library."""

import ranked


def test_second_file(with_comms):
    assert with_comms.local_rank == ranked.LOCAL_RANK
