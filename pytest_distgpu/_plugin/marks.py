"""Whether a test is any business of ours. Every test of every run is asked this."""

from __future__ import annotations

import re

import pytest

from .._core.errors import BadInput
from .._core.settings import Settings
from .._item import pytest_private
from .._unittest import attributes
from . import fixtures

MARKS = {
    "world_size": "world_size(*sizes, backend=None, device=None, timeout=None, check=True, "
    "nodes=None, expect_crash=None): "
    "run the test in that many fresh processes",
    "gpu": "gpu(n): the test needs n GPUs; without n, one for each rank",
    "skip_if_asan": "skip_if_asan: skip the test under AddressSanitizer",
    "requires_backend": "requires_backend(name): skip the test if torch lacks that backend",
}
_LABEL = "distgpu"
LABEL_HELP = f"{_LABEL}(world_size=n): put by pytest-distgpu on each distributed test, for -m"
_OBSTACLE = pytest.StashKey[str | None]()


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


def left_alone(node: pytest.Item, settings: Settings) -> set[str]:
    """Our names among the node's marks that the project has registered for itself."""
    used = _used(node)
    if not used or settings.claim_marks:
        return set()
    if isinstance(node, pytest.Function) and is_distributed(node):
        return set()
    lines = (line for line in node.config.getini("markers") if line not in MARKS.values())
    return used & {re.split(r"[(:]", line)[0].strip() for line in lines}


def label(item: pytest.Item, world_size: int | None) -> None:
    """Puts the `distgpu` mark on a test, in place of an earlier one."""
    item.own_markers[:] = [mark for mark in item.own_markers if mark.name != _LABEL]
    decorator = getattr(pytest.mark, _LABEL).with_args(world_size=world_size)
    item.add_marker(decorator)
    if item.config.getoption("keyword", ""):
        object.__setattr__(decorator.mark, "name", _NoKeyword(_LABEL))


class _NoKeyword(str):
    """A mark's name that `-k` does not find: `-k "not gpu"` must not drop every test of ours."""

    def lower(self) -> str:
        return ""


def obstacle(node: pytest.Item) -> str | None:
    """Why the harness cannot work on this system or with this pytest, if it cannot."""
    if _OBSTACLE not in node.config.stash:
        node.config.stash[_OBSTACLE] = _find_obstacle(node)
    return node.config.stash[_OBSTACLE]


def _find_obstacle(node: pytest.Item) -> str | None:
    from .._core import system

    try:
        system.require_posix()
    except BadInput as error:
        return str(error)
    if missing := pytest_private.missing_names(node):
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
    unknown = obstacle(node) and pytest_private.missing_names(node)
    return bool(unknown) or fixtures.uses_with_comms(node)
