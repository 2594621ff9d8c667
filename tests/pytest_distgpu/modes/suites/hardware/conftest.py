"""Records what the simulator is told, and how often a test's requirements are worked out."""

import collections

import pytest

from pytest_distgpu import _simulate
from pytest_distgpu._core import notices
from pytest_distgpu._plugin import requirements

configure, read = _simulate.configure, requirements.read
told, reads = [], collections.Counter()
_simulate.configure = lambda *options: told.append(options) or configure(*options)
requirements.read = lambda item, settings: reads.update([item.name]) or read(item, settings)
notices.add("from a conftest file")


@pytest.fixture
def last_told():
    return told[-1]


def pytest_runtest_logfinish():
    notices.add(f"requirements were read at most {max(reads.values(), default=1)} time")
