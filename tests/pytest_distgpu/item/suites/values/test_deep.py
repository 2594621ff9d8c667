"""Effects that lie deep in the user's modules, or in a setting. Every test here passes."""

import collections
import contextvars
import dataclasses
import decimal
import io
import logging
import os
import socket
import sys
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from os import environ
from random import random

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.world_size(1)
wide = pytest.fixture(scope="class")  # outside a class, it ends with the test


@dataclasses.dataclass(slots=True)
class Node:
    inner: object = None
    value: int = 0


def switch():
    on = False

    def turn(to=None):
        nonlocal on
        on = on if to is None else to
        return on

    return turn


deep = Node(Node(Node(Node(Node(Node({"stages": [(Node(), threading.Lock())]}))))))
turn, local, variable = switch(), threading.local(), contextvars.ContextVar("v", default=0)
rows = [[0] for _ in range(2000)]


def own_state():
    leaf = deep.inner.inner.inner.inner.inner.inner["stages"][0][0]
    return leaf, [leaf.value, turn(), getattr(local, "on", 0), variable.get(), rows[-1][0]]


@wide
def changes_own_state():
    own_state()[0].value = local.on = rows[-1][0] = turn(1)
    variable.set(1)
    return "data"


def test_ok_own_state_is_carried(changes_own_state):
    assert own_state()[1] == [1] * 5


def test_ok_own_state_is_not_carried_further():
    assert own_state()[1] == [0] * 5


weight, array = torch.zeros(2), np.zeros(2)
view, pair = weight[1:], (torch.zeros(1), "name")
model = types.SimpleNamespace(net=torch.nn.Dropout())
options = alias = collections.UserDict(lr=0)


@wide
def changes_opaque_objects():
    weight.data[1] = array[1] = options["lr"] = 1
    pair[0].numpy()[0] = 1
    model.net.eval()
    return "data"


def test_ok_opaque_objects_are_carried(changes_opaque_objects):
    assert [weight[1], view[0], array[1], pair[0][0], options["lr"]] == [1] * 5
    assert options is alias and not model.net.training
    view[0] = 2
    assert weight[1] == 2


class Registry(dict):
    strict = False


class Stream(list):
    def __iter__(self):
        raise RuntimeError("it can be read only once")


registry, stream, dropout = Registry(), Stream(), torch.nn.Dropout()
lazy, shards = torch.nn.LazyLinear(1), [torch.zeros(1)] * 2000
logging.getLogger("buffered").addHandler(logging.StreamHandler(log := io.StringIO()))


@wide
def never_undone():
    registry.strict = True
    dropout.eval()
    lazy(torch.ones(3))
    shards[0].data[0] = 1
    logging.getLogger("buffered").setLevel(logging.INFO)
    logging.getLogger("buffered").info("setup")
    return os.devnull  # which is also the file of a handler of pytest's


@pytest.mark.parametrize("parameter", [dropout, dropout])
def test_ok_each_setup_has_its_effect(never_undone, parameter):
    assert (registry.strict, lazy.weight.shape, shards[-1]) == (True, (1, 3), 1)
    assert parameter is dropout and not dropout.training
    logging.getLogger("buffered").info("call")
    assert "call" in log.getvalue()


singletons = {}


def singleton():
    return singletons.setdefault("settings", Node())


@wide
def changes_singleton():
    singleton().value = 1
    return "data"


@pytest.fixture(scope="module")
def makes_singleton():
    return singleton().value


def test_ok_an_earlier_test_makes_an_object(makes_singleton):
    assert singleton().value == 0


def test_ok_a_change_in_that_object_is_carried(changes_singleton):
    assert singleton().value == 1


pool, instances = ThreadPoolExecutor(1), weakref.WeakSet()


@wide
def uses_machinery():
    instances.add(event := threading.Event())
    environ["USED"] = str(pool.submit(random).result())
    yield "data"
    pool.shutdown()
    del environ["USED"], event


def test_ok_machinery_stays_the_ranks_own(uses_machinery):
    assert environ is os.environ and random is sys.modules["random"].random
    assert pool.submit(environ.get, "USED").result()


def settings():
    return [
        logging.getLogger("job.part").isEnabledFor(logging.DEBUG),
        not logging.getLogger("job").propagate,
        decimal.getcontext().prec == 3,
        sys.getrecursionlimit() == 4321,
        socket.getdefaulttimeout() == 77,
        np.geterr()["divide"] == "raise",
        str(np.array([0.126])) == "[0.13]",
        str(torch.tensor(0.126)) == "tensor(0.13)",
        warnings.filters[0][:3] == ("error", None, DeprecationWarning),
    ]


@wide
def changes_settings():
    logger, limit = logging.getLogger("job"), sys.getrecursionlimit()
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.addHandler(printing := logging.StreamHandler())
    sys.setrecursionlimit(4321)
    socket.setdefaulttimeout(77)
    torch.set_printoptions(precision=2)
    warnings.simplefilter("error", DeprecationWarning)
    with decimal.localcontext() as context, np.errstate(divide="raise"), np.printoptions(2):
        context.prec = 3
        yield "data"
    logger.setLevel(logging.NOTSET)
    logger.propagate = True
    logger.removeHandler(printing)
    sys.setrecursionlimit(limit)
    socket.setdefaulttimeout(None)
    torch.set_printoptions(precision=4)


def test_ok_settings_are_carried(changes_settings):
    assert settings() == [True] * 9


def test_ok_settings_are_not_carried_further():
    assert settings() == [False] * 9
