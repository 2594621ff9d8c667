"""Tells the tests that the plugin acts on from ordinary ones. It runs for every test."""

from __future__ import annotations

import re

import pytest

from .._core.errors import BadInput
from .._core.settings import Settings
from .._item import LABEL
from .._unittest import attributes
from . import fixtures

MARKS = {
    "world_size": "world_size(*sizes, backend=None, device=None, timeout=None, check=True, "
    "strict=None, nodes=None, expect_crash=None, gpu_memory=None): "
    "run the test in that many fresh processes",
    "gpu": "gpu(n, gpu_memory=None): the test needs n GPUs; without n, one for each rank",
    "skip_if_asan": "skip_if_asan: skip the test under AddressSanitizer",
    "requires_backend": "requires_backend(name): skip the test if torch lacks that backend",
}
LABEL_HELP = f"{LABEL}(world_size=n): put by pytest-distgpu on each distributed test, for -m"
_OBSTACLES = pytest.StashKey[dict[type, str | None]]()  # by the kind of test


def asks_for_us(node: pytest.Item, settings: Settings) -> bool:
    """Whether it has a mark, fixture or decorator that we act on."""
    if _used(node) - left_alone(node, settings):
        return True
    return isinstance(node, pytest.Function) and (
        _takes_with_comms(node)
        or any(attributes.values(name, node.cls, node.function) for name in attributes.ALL)
    )


def is_distributed(node: pytest.Function) -> bool:
    """Whether it runs on ranks with no mark: by our `with_comms`, or by its class."""
    by_class = attributes.values(attributes.DISTRIBUTED, node.cls, node.function)
    return bool(by_class) or _takes_with_comms(node)


def asks_for_ranks(node: pytest.Item, settings: Settings) -> bool:
    """Whether its own marks, fixtures or class make it distributed. It runs none of its code."""
    marked = "world_size" in _used(node) - left_alone(node, settings)
    return marked or (isinstance(node, pytest.Function) and is_distributed(node))


def left_alone(node: pytest.Item, settings: Settings) -> set[str]:
    """Our names among the node's marks that the project has registered for itself."""
    used = _used(node)
    if not used or settings.claim_marks:
        return set()
    if isinstance(node, pytest.Function) and is_distributed(node):
        return set()
    # A project may have copied our lines from `--markers`, of a release with other keywords.
    ours = tuple(line.rpartition(": ")[2] for line in MARKS.values())
    lines = (line for line in node.config.getini("markers") if not line.endswith(ours))
    return used & {re.split(r"[(:]", line)[0].strip() for line in lines}


def obstacle(node: pytest.Item) -> str | None:
    """Why the harness cannot work on this system or with this pytest, if it cannot."""
    known = node.config.stash.setdefault(_OBSTACLES, {})
    if type(node) not in known:
        known[type(node)] = _find_obstacle(node)
    return known[type(node)]


def _find_obstacle(node: pytest.Item) -> str | None:
    from .._core import system
    from .._item import pytest_shape

    try:
        system.require_posix()
    except BadInput as error:
        return str(error)
    if missing := pytest_shape.missing_names(node):
        return (
            f"pytest-distgpu does not know pytest {pytest.__version__}, which has no "
            f"{', '.join(missing)}: update pytest-distgpu, or install an earlier pytest"
        )
    return None


def _used(node: pytest.Item) -> set[str]:
    return {mark.name for mark in node.iter_markers() if mark.name in MARKS}


def _takes_with_comms(node: pytest.Function) -> bool:
    if "with_comms" not in node.fixturenames:
        return False
    # Whose fixture it is can be told only from private names.
    from .._item import pytest_shape

    unknown = obstacle(node) and pytest_shape.missing_names(node)
    return bool(unknown) or fixtures.uses_with_comms(node)
