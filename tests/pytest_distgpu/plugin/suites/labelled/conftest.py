import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if item.name == "test_by_hook":
            item.add_marker(pytest.mark.world_size(4))
