"""The two ends of a link, in one process, over a real store."""

import contextlib
import dataclasses
import json
import pickle
import typing

import pytest
import torch.distributed as dist

from pytest_distgpu._core import messages as ranks
from pytest_distgpu._core.channel import readable
from pytest_distgpu._launch import stalls, supervisor, terminal_queue
from pytest_distgpu._modes.multinode.cluster import codec
from pytest_distgpu._modes.multinode.cluster.link import Link
from pytest_distgpu._modes.multinode.cluster.messages import (
    Advance,
    FromRank,
    Goodbye,
    Relayed,
    ToRank,
)
from pytest_distgpu._modes.multinode.cluster.torchrun import Place

FRAMES = (ranks.Frame("café\udcff.py", 3, "f"),)
ERROR = ranks.Error("builtins", "OSError", "a\nb", "text", FRAMES)


@pytest.mark.parametrize(
    "message",
    [
        Advance(None),
        Relayed(3, ranks.Kill()),
        Relayed(3, ranks.PhaseDone("call", "failed", 0, ERROR, xfail="")),
        Relayed(3, ranks.Output("stderr", "call", bytes(range(256)))),
        Relayed(3, ranks.Snapshot(FRAMES, 0.5, True, False, (("0", float("inf")),))),
    ],
)
def test_a_message_is_one_line_of_json(message):
    line = codec.encode(message)
    assert b"\n" not in line and json.loads(line)[""] == type(message).__name__
    assert codec.decode(line) == message


@pytest.mark.parametrize(
    "line",
    [
        pickle.dumps(Advance(None)),
        b"[" * 100_000,
        b"null",
        b'{"": "Advance"}',
        b'{"": "Advance", "next_test": 1}',
        b'{"": "Advance", "next_test": null, "more": 1}',
        codec.encode(ranks.Kill()),
        codec.encode(Relayed(0, ranks.FixtureValue(b"a pickle"))),
        codec.encode(Relayed(0, ranks.Output("stdin", "call", b""))),
        codec.encode(Relayed(True, ranks.Kill())),
    ],
    ids=lambda line: repr(line[:50]),
)
def test_nothing_else_is_decoded(line):
    with pytest.raises(codec.Garbled):
        codec.decode(line)


def test_every_message_of_the_supervisor_crosses_or_is_answered_on_its_node():
    used = {
        kind
        for module in (supervisor, stalls, terminal_queue)
        for kind in vars(module).values()
        if dataclasses.is_dataclass(kind) and kind.__module__ == ranks.__name__
    }
    local = {ranks.WantFixture, ranks.WantTerminal, ranks.Terminal, ranks.LeftTerminal}
    assert used - set(typing.get_args(ToRank | FromRank)) == local


@pytest.fixture
def store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@pytest.fixture
def open_end(store):
    with contextlib.ExitStack() as stack:
        links = []

        def open_(node, patience=60):
            links.append(Link(Place(node, 2, "127.0.0.1", store.port, True, patience), 1 - node))
            stack.callback(links[-1].close)
            return links[-1]

        yield open_
        for link in links:
            link.leave(Goodbye(0))


def take(link):
    while (message := link.receive()) is None and not link.ended:
        assert readable([link.fileno()], 60)
    return message


def test_messages_arrive_in_order_and_before_the_end(open_end):
    leader, follower = open_end(0), open_end(1)
    sent = [Advance(str(number)) for number in range(1000)]
    for message in sent:
        follower.send(message)
    follower.leave(Goodbye(3, "why"))
    assert list(iter(lambda: take(leader), None)) == sent
    assert leader.goodbye == Goodbye(3, "why")


def test_a_sender_is_congested_until_the_other_end_takes_its_messages(open_end, store):
    leader, follower = open_end(0), open_end(1)
    large = Advance("x" * 10_000_000)
    follower.send(large)
    assert follower.is_congested
    assert take(leader) == large
    leader.send(Advance("taken"))
    assert take(follower) == Advance("taken")
    assert not follower.is_congested
    assert store.num_keys() < 10  # what was read is deleted


def test_an_attempt_that_died_does_not_confuse_the_next(open_end):
    lonely = open_end(1, patience=0.05)
    assert take(lonely) is None and "did not join within 0.5 s" in lonely.ended
    for attempt in ("first", "second"):
        leader, follower = open_end(0), open_end(1)
        follower.send(Advance(attempt))
        assert take(leader) == Advance(attempt)


def test_a_garbled_message_ends_the_link(open_end):
    leader, follower = open_end(0), open_end(1)
    follower.send(ranks.Kill())
    assert take(leader) is None
    assert "sent something unreadable" in leader.ended
