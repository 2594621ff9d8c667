"""Finding a rank's open files."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

from pytest_distgpu._rank import open_files


def test_the_search_does_not_break_a_tuple_that_another_thread_is_building(tmp_path):
    half_built, searching = threading.Event(), threading.Event()

    def numbers():
        yield 1
        half_built.set()
        searching.wait()

    class File(io.FileIO):
        def writable(self):
            searching.set()
            building.exception()
            return True

    with ThreadPoolExecutor(1) as pool, File(tmp_path / "rows", "w") as file:
        building = pool.submit(tuple, numbers())
        half_built.wait()
        assert file in open_files._open_files()
    assert building.result() == (1,)
