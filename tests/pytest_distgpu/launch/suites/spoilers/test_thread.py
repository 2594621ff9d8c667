"""Starts a thread on import, which holds a lock."""

import threading

import pytest
from threaded import multiply_on_two_threads

LOCK, held = threading.Lock(), threading.Event()


def hold():
    with LOCK:
        held.set()
        threading.Event().wait()


THREAD = threading.Thread(target=hold, name="holder", daemon=True)
THREAD.start()
held.wait()


@pytest.mark.world_size(2, timeout=60)
def test_thread(with_comms, rank):
    multiply_on_two_threads()
    assert THREAD.is_alive()
