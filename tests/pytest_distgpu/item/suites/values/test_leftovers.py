"""Fixtures do again what an earlier test has left in the pytest process."""

import colorsys
import fractions
import functools
import logging
import os
import threading
import types
from unittest import mock

import pytest
import torch

from pytest_distgpu import once

distributed = pytest.mark.world_size(1)
wide = pytest.fixture(scope="class")  # outside a class, it ends with the test


class Base:
    kinds = {}  # noqa: RUF012


class Options(Base):
    dry_run = False

    def turn_on(self):
        type(self).dry_run = True


MODE, nested, tags = "lax", {"job": {"retries": 0, "old": 1}}, set()
options, dropout = Options(), torch.nn.Dropout()
hidden, given = {"on": False}, types.SimpleNamespace(on=False)
turn_on_hidden = functools.partial(hidden.update, on=True)
storage, spy = types.SimpleNamespace(delete=os.remove), mock.Mock()
process, session, opened = {}, {}, []
is_set_up, tools = False, {}


def assign():
    global MODE
    import late_options

    MODE = late_options.MODE = os.environ["MODE"] = "strict"
    nested["job"]["retries"] = 3
    nested["job"].pop("old", None)
    tags.add("slow")
    options.turn_on()
    options.kinds.setdefault("half", fractions.Fraction)
    dropout.eval()
    turn_on_hidden()
    logging.getLogger("left").setLevel(logging.DEBUG)
    torch.set_default_dtype(torch.float64)
    torch.backends.cudnn.deterministic = True


def assigned():
    import late_options

    return {
        "global": MODE == "strict",
        "in a module that a test imported": late_options.MODE == "strict",
        "variable": os.environ.get("MODE") == "strict",
        "nested": nested == {"job": {"retries": 3}},
        "set": "slow" in tags,
        "class": Options.dry_run,
        "registry": "half" in Base.kinds,
        "model": not dropout.training,
        "through a partial": hidden["on"],
        "logger": logging.getLogger("left").level == logging.DEBUG,
        "dtype": torch.get_default_dtype() == torch.float64,
        "cuDNN": torch.backends.cudnn.deterministic,
    }


def my_rank():
    return process.setdefault("rank", os.environ.get("RANK"))


def connect():
    if not session:
        opened.append("connection")
        session.update(lock=threading.Lock(), user="me")
    return session["user"]


def set_up():
    global is_set_up
    if not is_set_up:
        is_set_up, tools["saw"] = True, "sharp"


def fake(*_):
    return 0


@pytest.fixture(scope="module", autouse=True)
@once
def cleans_up():
    with pytest.MonkeyPatch.context() as patch, torch.backends.cudnn.flags(enabled=True):
        patch.setenv("MODE", "lax")
        patch.setattr(colorsys, "hls_to_rgb", colorsys.hls_to_rgb)
        patch.setattr(torch.hub, "DEFAULT_CACHE_DIR", torch.hub.DEFAULT_CACHE_DIR)
        patch.setattr(fractions.Fraction, "conjugate", fractions.Fraction.conjugate)
        yield
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)


@pytest.fixture(scope="module")
def gives_a_global():
    return [given]


def test_ok_an_ordinary_test_leaves_things(gives_a_global):
    assign()
    set_up()
    given.on, storage.delete = True, spy
    colorsys.hls_to_rgb = fractions.Fraction.conjugate = fake
    torch.hub.DEFAULT_CACHE_DIR = os.path.join("a", "b")
    assert (my_rank(), connect()) == (None, "me")


@wide
def assigns_again():
    assign()
    return "data"


@distributed
def test_ok_what_a_fixture_does_again_holds(assigns_again):
    assert [name for name, holds in assigned().items() if not holds] == []
    assert my_rank() == "0"


@wide
def assigns_to_its_argument(gives_a_global):
    gives_a_global[0].on = True
    return "data"


@distributed
def test_ok_also_through_an_argument(assigns_to_its_argument):
    assert given.on


@wide
def finds_it_set_up():
    set_up()
    return "data"


@distributed
def test_ok_a_flag_does_not_come_alone(finds_it_set_up):
    set_up()
    assert tools == {"saw": "sharp"}


@wide
def asks_for_another(request):
    return request.getfixturevalue("plain_data")


@wide
def plain_data():
    return "data"


@distributed
def test_ok_the_watch_of_an_inner_fixture_is_no_use(asks_for_another):
    assert (MODE, my_rank()) == ("lax", "0")


@wide
def reads():
    assert colorsys.hls_to_rgb is fractions.Fraction.conjugate is fake
    assert fractions.Fraction(1).conjugate() == 0
    assert {type(name) for name in globals() if not name.startswith("_")} == {str}
    return connect(), list(opened)


@distributed
def test_ok_what_a_fixture_does_not_use_stays_behind(reads):
    assert [name for name, holds in assigned().items() if holds] == ["variable", "logger", "cuDNN"]
    assert my_rank() == "0"
    assert reads == ("me", ["connection"])


def test_ok_the_watch_leaves_no_trace(reads):
    assert {type(name) for name in globals()} == {str}
    assert type(colorsys) is types.ModuleType
    assert vars(fractions.Fraction)["conjugate"] is fake


@wide
def mocks_again():
    storage.delete = spy
    return "data"


@wide
def patches_module_again():
    colorsys.hls_to_rgb = fake
    return "data"


@wide
def sets_text_again():
    torch.hub.DEFAULT_CACHE_DIR = "a/b"
    return "data"


@wide
def patches_class_again():
    fractions.Fraction.conjugate = fake
    return "data"


@pytest.fixture(scope="module")
def casts():
    with torch.autocast("cpu"):
        yield "data"


@wide
def casts_again():
    with torch.autocast("cpu"):
        yield "data"


@wide
def sets_device_again():
    torch.set_default_device("meta")
    return "data"


def test_ok_an_ordinary_test_leaves_a_device(casts):
    torch.set_default_device("meta")
    assert torch.zeros(1).is_meta


REPEATS = [f"{verb}_again" for verb in ("mocks", "patches_module", "patches_class", "casts")]
REPEATS += ["sets_device_again", "sets_text_again"]


@pytest.fixture
def named(request):
    return request.getfixturevalue(request.param)


@distributed
@pytest.mark.parametrize("named", REPEATS, indirect=True)
def test_refused_again(named):
    pass
