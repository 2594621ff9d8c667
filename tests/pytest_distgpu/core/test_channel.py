"""`Channel`, with both ends in one process."""

import os
import socket
import threading

import pytest

from pytest_distgpu._core.channel import Channel


@pytest.fixture
def ends():
    pair = [Channel(end) for end in socket.socketpair()]
    yield pair
    for end in pair:
        end.close()


def test_messages_arrive_in_order(ends):
    for number in range(3):
        ends[0].send(number)
    assert (ends[1].receive(), ends[1].drain(), ends[1].drain()) == (0, [1, 2], [])


def test_silence_gives_none(ends):
    assert ends[1].receive(0) is None


def test_half_a_message_blocks_nobody(ends):
    ends[0].send("whole")
    data = os.read(ends[1].fileno(), 4096)
    for byte in data[:-1]:
        os.write(ends[0].fileno(), bytes([byte]))
        assert ends[1].drain() == []
    os.write(ends[0].fileno(), data[-1:])
    assert ends[1].drain() == ["whole"]


def test_large_messages_from_several_threads_do_not_mix(ends):
    messages = [bytes([number]) * 1_000_000 for number in range(4)]
    threads = [threading.Thread(target=ends[0].send, args=(message,)) for message in messages]
    for thread in threads:
        thread.start()
    assert sorted(ends[1].receive() for _ in messages) == messages
    for thread in threads:
        thread.join()


def test_descriptors_travel_and_are_not_inherited(ends):
    reader, writer = os.pipe()
    ends[0].send("a pipe", [writer])
    assert ends[1].receive() == "a pipe"
    (copy,) = ends[1].take_fds(1)
    os.write(copy, b"through")
    assert (os.read(reader, 7), os.get_inheritable(copy)) == (b"through", False)
    for fd in (reader, writer, copy):
        os.close(fd)


def test_the_end_comes_after_the_last_message_even_if_the_socket_is_shared(ends):
    copy = os.dup(ends[0].fileno())
    ends[0].send("last")
    ends[0].hang_up()
    assert ends[1].receive() == "last"
    with pytest.raises(EOFError):
        ends[1].receive()
    os.close(copy)


def test_sending_to_a_dead_peer_is_no_error(ends):
    ends[1].close()
    ends[0].send("anyone?")
    assert (ends[0].drain(), ends[0].ended) == ([], True)
