"""To watch a fixture does no harm to tests that are not distributed."""

import functools
import os

import pytest


class Payload:
    def __getstate__(self):
        os.environ["PICKLED"] = "yes"
        return {}


class Key:
    is_broken = False

    def __hash__(self):
        return 1 // (not self.is_broken)


opaque, table = functools.partial(print, Payload()), {Key(): 1}


class TestPlain:
    @pytest.fixture(scope="class")
    @classmethod
    def pickled(cls):
        return "PICKLED" in os.environ

    def test_ok_no_rank_could_use_the_fixture(self, request):
        os.environ.pop("PICKLED", None)
        assert not request.getfixturevalue("pickled")


class TestMixed:
    @pytest.fixture(scope="class")
    @classmethod
    def data(cls):
        return "data"

    def test_ok_the_watch_fails(self, request, monkeypatch):
        monkeypatch.setattr(Key, "is_broken", True)
        assert request.getfixturevalue("data") == "data"

    @pytest.mark.world_size(1)
    def test_refused_unwatched(self, data):
        pass
