"""What a test's marks, class and fixtures ask for."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest

from .._core import settings as _settings
from .._core.errors import BadInput
from .._core.policy import Policy
from .._core.settings import Keywords, Settings
from .._item import pytest_private
from .._launch.devices.choice import Inventory, Needs
from .._unittest import case_needs
from .marks import MARKS, is_distributed, left_alone

if TYPE_CHECKING:
    from .._item.item_job import ItemJob
    from .._rank.context import Job

# A node's disk lasts for one test, and modules take note of its path when they are imported.
_ON_NODES = Policy(
    may_span_nodes=False,
    may_reuse_ranks=False,
    ranks_import_tests="nodes= gives each its own TMPDIR",
)
_SIZE = "_distgpu_world_size"  # the hidden parameter of a test with several sizes


@dataclass(frozen=True)
class Requirements:
    """What one test needs of the machine and of the harness."""

    needs: Needs  # with no world size, the test stays in the pytest process
    keywords: Keywords = field(default_factory=Keywords)
    policy: Policy = field(default_factory=Policy)
    wrap_job: Callable[[ItemJob], Job] = lambda job: job  # makes another kind of job of the test
    fit: Callable[[Needs, Inventory], Needs] = lambda needs, _: needs  # to the devices on offer
    launches_itself: bool = False  # it stays in the pytest process, and starts ranks from there


def expand_sizes(metafunc: pytest.Metafunc, settings: Settings) -> None:
    """Makes one test for each size, of a test that gives several."""
    node = metafunc.definition
    try:
        sizes, _ = _sizes(node, _marks(node, settings), settings)
    except BadInput:
        return  # it fails its own test, when that runs
    if len(sizes) > 1:
        ids = [f"ws{size}" for size in sizes]
        pytest_private.parametrize_unless_marked(metafunc, "world_size", _SIZE, sizes, ids)


def read(
    item: pytest.Item, settings: Settings, default_size: int | None = None
) -> Requirements | None:
    """A test's requirements, or None if it has none. Raises BadInput.

    A test that gives no size of its own gets `default_size`.
    """
    marks = _marks(item, settings)
    size, keywords = _size(item, marks, settings)
    size = size or default_size
    needs = Needs.of(size, keywords)
    if isinstance(item, pytest.Function):
        needs = case_needs.added(needs, item.cls, item.function)
    if "gpu" in marks:
        gpus, memory = _gpu_mark(marks["gpu"][0], size)
        needs = dataclasses.replace(needs, gpus=gpus)
        keywords = dataclasses.replace(keywords, gpu_memory=keywords.gpu_memory or memory)
    required = tuple(map(_backend, marks.get("requires_backend", ())))
    needs = dataclasses.replace(
        needs,
        required_backends=needs.required_backends + required,
        skip_if_asan=needs.skip_if_asan or "skip_if_asan" in marks,
    )
    if needs == Needs():
        return None
    return Requirements(needs, keywords, _ON_NODES if needs.nodes else Policy())


def _marks(node: pytest.Item, settings: Settings) -> dict[str, list[pytest.Mark]]:
    """Those that we act on, the closest first."""
    callspec = pytest_private.callspec(node)
    found = list(callspec.marks) if callspec else []
    for parent in reversed(node.listchain()):
        # pytest lists a base class's marks before those of the class itself.
        for cls in parent.obj.__mro__ if isinstance(parent, pytest.Class) else ():
            own = vars(cls).get("pytestmark", [])
            found += [getattr(m, "mark", m) for m in (own if isinstance(own, list) else [own])]
        found += parent.own_markers
    ours = MARKS.keys() - left_alone(node, settings)
    marks: dict[str, list[pytest.Mark]] = {}
    for mark in found:
        if mark.name in ours:
            marks.setdefault(mark.name, []).append(mark)
    return marks


def _size(
    item: pytest.Item, marks: dict[str, list[pytest.Mark]], settings: Settings
) -> tuple[int | None, Keywords]:
    sizes, keywords = _sizes(item, marks, settings)
    if not isinstance(item, pytest.Function):
        return sizes[0] if sizes else None, keywords
    callspec = pytest_private.callspec(item)
    params = callspec.params if callspec else {}
    if len(sizes) > 1:
        if params.get(_SIZE) not in sizes:
            raise BadInput(
                f"world_size has several sizes, {sizes}, which cannot be expanded on a "
                "pytest.param, a TestCase, or a mark added after collection: give one size "
                "here, and add a param or a subclass for each other"
            )
        return params[_SIZE], keywords
    # A parameter outranks the class's attribute, but not a mark.
    given = "world_size" not in marks and type(params.get("world_size")) is int
    if (sizes and not given) or not is_distributed(item):
        return sizes[0] if sizes else None, keywords
    size = params.get("world_size", settings.world_size)
    return _settings.world_size("the world_size parameter", size, settings), keywords


def _sizes(
    node: pytest.Item, marks: dict[str, list[pytest.Mark]], settings: Settings
) -> tuple[list[int], Keywords]:
    if "world_size" in marks:
        mark = marks["world_size"][0]
        try:
            keywords = _settings.keywords(**mark.kwargs)
        except BadInput as error:
            raise BadInput(f"in the world_size mark, {error}") from None
        given = mark.args[0] if len(mark.args) == 1 else mark.args
        return _settings.world_sizes("the size in the world_size mark", given, settings), keywords
    if isinstance(node, pytest.Function) and node.cls and is_distributed(node):
        attribute = inspect.getattr_static(node.cls, "world_size", None)
        if isinstance(attribute, _ATTRIBUTES):
            return case_needs.sizes(node.cls, node.originalname, settings), Keywords()
    return [], Keywords()


# Anything but a method or a fixture.
_ATTRIBUTES = (int, float, str, list, tuple, range, property, case_needs.CACHED_PROPERTY)


def _one_argument(mark: pytest.Mark, keyword: str, example: str, *others: str) -> object:
    """A mark's only argument, by position or as `keyword`, apart from the keywords `others`."""
    named = {name: value for name, value in mark.kwargs.items() if name not in others}
    given = [*mark.args, *named.values()]
    if len(given) != 1 or named.keys() - {keyword}:
        raise BadInput(f"the {mark.name} mark takes one argument: write {example}")
    return given[0]


def _gpu_mark(mark: pytest.Mark, size: int | None) -> tuple[int, int | None]:
    """The number of GPUs that the mark asks for, and the memory of each if it gives one."""
    memory = mark.kwargs.get("gpu_memory")
    if memory is not None:
        memory = _settings.byte_size("in the gpu mark, gpu_memory", memory)
    if not mark.args and mark.kwargs.keys() <= {"gpu_memory"}:
        return size or 1, memory
    count = _one_argument(mark, "n", "gpu(2)", "gpu_memory")
    return _settings.count("the count in the gpu mark", count), memory


def _backend(mark: pytest.Mark) -> Any:
    return _one_argument(mark, "name", 'requires_backend("nccl")')
