import threading

import pytest

from pytest_distgpu import run
from pytest_distgpu._core import notices

DEFAULT = (2**30, True, ("fabric", "my.io"))


@pytest.mark.world_size(2, gpu_memory="512 mb", strict=False)
def test_keywords(with_comms, last_told):
    assert last_told == (512_000_000, False, DEFAULT[2])
    notices.add("from each rank, with {} kept")


@pytest.mark.world_size(2)
def test_the_next_job_has_the_defaults(with_comms, last_told):
    assert last_told == DEFAULT
    notices.add("from each rank, with {} kept")
    thread = threading.Thread(target=notices.add, args=[f"from a thread of {with_comms.rank}"])
    thread.start()
    thread.join()


@pytest.mark.gpu(gpu_memory=4096)
def test_in_the_pytest_process(last_told):
    assert last_told == (4096, *DEFAULT[1:])


def test_run(last_told):
    assert last_told == DEFAULT
    run(lambda comms: notices.add("from run()"), world_size=1, gpu_memory="1 GB")
