"""A plugin that is loaded before ours, so that its hooks are called later."""

import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if item.name == "test_by_early_plugin":
            item.add_marker(pytest.mark.world_size(2))


def pytest_collection_finish(session):
    assert all(type(mark.name) is str for item in session.items for mark in item.iter_markers())
