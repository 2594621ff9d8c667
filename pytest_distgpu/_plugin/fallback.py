"""What becomes of a test that is ours, where the harness cannot work."""

from __future__ import annotations

import pytest

from .._core.errors import BadInput
from .._core.settings import Settings
from .._launch.devices import choice, inventory
from . import marks, requirements


def decide(item: pytest.Item, settings: Settings, obstacle: str) -> None:
    """Fails a distributed test. One that marks only gate is skipped, or runs with no lease."""
    __tracebackhide__ = True
    try:
        if marks.asks_for_ranks(item, settings):
            raise BadInput(obstacle)
        wanted = requirements.read(item, settings)
        if wanted is None:
            return
        machine = choice.Inventory(asan=inventory.asan())
        machine = machine if wanted.needs.only_asan else inventory.take()
        placement = choice.choose(wanted.needs, machine, settings)
    except BadInput as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    if isinstance(placement, choice.Unavailable):
        if placement.fail:
            pytest.fail(placement.reason, pytrace=False)
        pytest.skip(placement.reason)
