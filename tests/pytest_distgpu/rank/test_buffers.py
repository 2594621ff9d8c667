"""Finding a rank's open files."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_distgpu._rank import buffers


@pytest.mark.world_size(1, device="cpu")
def test_the_search_does_not_break_a_tuple_that_another_thread_is_building(tmp_path):
    def build():
        while not done.is_set():
            tuple(number for number in range(10_000))

    done = threading.Event()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool, open(tmp_path / "rows", "w") as file:
        building = pool.submit(build)
        found = [file in buffers._open_files() for _ in range(20)]
        done.set()
        building.result()
    assert all(found)
