"""Where a fixture runs: once in the pytest process, or in each rank."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from .._core.errors import BadInput
from .._core.settings import Settings

if TYPE_CHECKING:
    import pytest

    from .._core.policy import Policy

    Definition = pytest.FixtureDef[Any]

F = TypeVar("F", bound=Callable[..., Any])
# A name, and how many overrides lie above this definition of it.
Key = tuple[str, int]

_PLACE = "_distgpu_place"
# Their fixtures hold this process's own machinery: patchers, event loops, tracers.
PROCESS_BOUND = ("_pytest", "pytest_mock", "pytest_asyncio", "pytest_cov", "anyio", "pyfakefs")


def per_rank(function: F) -> F:
    """Makes the fixture `function` run in each rank of each test. Goes under `@pytest.fixture`."""
    return _placed(function, "per_rank")


def once(function: F) -> F:
    """Makes the fixture `function` run in the pytest process. Goes under `@pytest.fixture`.

    Each rank gets a copy of its value.
    """
    return _placed(function, "once")


def _placed(function: F, place: str) -> F:
    if type(function).__module__.startswith("_pytest") or hasattr(function, "__pytest_wrapped__"):
        raise BadInput(f"@{place} is above @pytest.fixture on {function.__name__}: put it below")
    if getattr(function, _PLACE, place) != place:
        raise BadInput(f"{function.__name__} has both @once and @per_rank: keep one")
    setattr(function, _PLACE, place)
    return function


def is_marked(definition: Definition) -> bool:
    return hasattr(definition.func, _PLACE)


def package_of(definition: Definition) -> str:
    return (definition.func.__module__ or "").partition(".")[0]


class FixtureRules:
    """Decides where each fixture of one test runs. The pytest process and the ranks both ask.

    `look_up` gives the definitions of a name, the closest last. `for_effects` are the fixtures
    that the test uses without taking their value.
    """

    def __init__(
        self,
        look_up: Callable[[str], Sequence[Definition]],
        for_effects: Iterable[str],
        settings: Settings,
        policy: Policy,
    ) -> None:
        self._look_up = look_up
        self._for_effects = set(for_effects)
        self._settings = settings
        self._policy = policy

    def key_of(self, definition: Definition) -> Key | None:
        for depth, other in enumerate(reversed(self._look_up(definition.argname))):
            if other is definition:
                return definition.argname, depth
        return None

    def runs_once(self, key: Key) -> bool:
        """Whether it runs in the pytest process. Raises BadInput if it is told to, but cannot."""
        definition = self._definition(key)
        if definition is None:
            return False
        bound_to = self._rank_bound(key, set())
        if self._chosen(definition) == "once":
            if bound_to:
                raise BadInput(
                    f"fixture {key[0]!r} is to run once, but needs {bound_to!r}, which exists "
                    "only in a rank: drop `once`, or split the fixture in two"
                )
            return True
        package = package_of(definition)
        if package == "_pytest" and key[0] == "tmp_path":
            return not bound_to
        return not (
            bound_to
            or self._policy.all_fixtures_per_rank
            or definition.scope == "function"
            or package in PROCESS_BOUND
            or key[0] in self._for_effects
        )

    def split(self, names: Iterable[str], asked: Iterable[str]) -> tuple[set[str], dict[Key, bool]]:
        """Splits the fixtures `names`, and all that they need, by where they run.

        Returns the names that ranks set up, and for each fixture that runs once, whether ranks
        need its value. `asked` are the arguments of the test.
        """
        in_ranks: set[Key] = set()
        shared: dict[Key, bool] = {}
        wanted = set(asked)
        pending = [((name, 0), name in wanted) for name in names]
        while pending:
            key, value_wanted = pending.pop()
            if self.runs_once(key):
                shared[key] = value_wanted or shared.get(key, False)
            elif key not in in_ranks:
                in_ranks.add(key)
                pending += [(need, True) for need in self._needs(key)]
        return {name for name, _ in in_ranks} | {k[0] for k, v in shared.items() if v}, shared

    def unmarked(self, keys: Iterable[Key]) -> dict[Key, Definition]:
        """Those of `keys`, and of all that they need, which run once without being told to."""
        found: dict[Key, Definition] = {}
        seen, pending = set(), list(keys)
        while pending:
            key = pending.pop()
            if key not in seen and (definition := self._definition(key)):
                seen.add(key)
                pending += self._needs(key)
                if self.runs_once(key) and not self._chosen(definition):
                    found[key] = definition
        return found

    def _definition(self, key: Key) -> Definition | None:
        definitions = self._look_up(key[0])
        return definitions[-1 - key[1]] if key[1] < len(definitions) else None

    def _needs(self, key: Key) -> list[Key]:
        definition = self._definition(key)
        names = definition.argnames if definition else ()
        return [(name, key[1] + 1 if name == key[0] else 0) for name in names]

    def _chosen(self, definition: Definition) -> str | None:
        own_tmp_path = self._policy.all_fixtures_per_rank or self._settings.tmp_path == "per_rank"
        if definition.argname == "tmp_path" and own_tmp_path:
            return "per_rank"
        if definition.argname in self._settings.per_rank:
            return "per_rank"
        if definition.argname in self._settings.once:
            return "once"
        return getattr(definition.func, _PLACE, None)

    def _rank_bound(self, key: Key, seen: set[Key]) -> str | None:
        """The per-rank fixture that this one is, or needs."""
        definition = self._definition(key)
        if definition is None or key in seen:
            return None
        seen.add(key)
        if self._chosen(definition) == "per_rank":
            return key[0]
        return next(filter(None, (self._rank_bound(n, seen) for n in self._needs(key))), None)
