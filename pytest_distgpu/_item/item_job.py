"""The job behind a pytest test: finds the test in the rank's session, and runs it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from .._core import pickling
from .._core.policy import Policy
from .._core.settings import Settings
from .._rank import errors
from .._rank.context import Rank
from . import LABEL, pytest_private
from .fixture_rules import FixtureRules
from .locator import Locator, own_modules
from .protocol import RankProtocol
from .received_fixtures import Delivery, ReceivedFixtures


def fixture_rules(item: pytest.Function, settings: Settings, policy: Policy) -> FixtureRules:
    look_up = functools.cache(functools.partial(pytest_private.definitions, item))
    autouse = pytest_private.autouse_fixtures(item)
    used = (name for mark in item.iter_markers("usefixtures") for name in mark.args)
    for_effects = {*autouse, *used, *item.config.getini("usefixtures")}
    return FixtureRules(look_up, for_effects, settings, policy)


@dataclass(frozen=True)
class ItemJob:
    """Runs a pytest test in a rank, with the values of the fixtures that ran once."""

    locator: Locator
    settings: Settings
    policy: Policy
    fixtures: frozenset[str]  # those that the rank sets up
    delivery: Delivery | None  # of fixtures that ran in the pytest process
    base_temp: str | None
    logs: dict[str, int | None]  # the level of live logs and of the log file, if in use

    def run(self, rank: Rank) -> int:
        with contextlib.closing(ReceivedFixtures(rank)) as received:
            try:
                item = self.prepare(rank)
                if self.delivery:
                    received.take(item, self.delivery)
            except BaseException as error:
                rank.report(errors.outcome_of("setup", error))
            else:
                self._run(item, rank, received)
        return 0

    def _run(self, item: pytest.Function, rank: Rank, received: ReceivedFixtures) -> None:
        rules = fixture_rules(item, self.settings, self.policy)

        def replacement(definition: pytest_private.Definition) -> Callable[[], object] | None:
            key = rules.key_of(definition)
            if key is None or not rules.runs_once(key):
                return None
            return functools.partial(received.value, item, key)

        # The pytest process has judged the skip marks. A rank would count only its own GPUs.
        judged: contextlib.AbstractContextManager[None] = pytest_private.skip_marks_ignored()
        if self.policy.ranks_judge_skip_marks:
            judged = contextlib.nullcontext()
        with pytest_private.fixtures_replaced(replacement), judged:
            RankProtocol(item, rank, self.logs, self.policy).run()
        if rank.start.reuse:
            pytest_private.drop_request(item)

    def prepare(self, rank: Rank) -> pytest.Function:
        """Finds the test, and leaves it only the fixtures that this rank sets up."""
        item = self.locator.find()
        vars(item)["location"] = self.locator.location
        pickling.modules_by_path.update({m.__file__ or "": m for m in own_modules(item)})
        names = [name for name in item.fixturenames if name in self.fixtures]
        item.fixturenames = sorted(names, key=lambda name: name != "with_comms")
        if not item.get_closest_marker(LABEL):  # it was collected again, in this process
            item.add_marker(getattr(pytest.mark, LABEL)(world_size=rank.start.world_size))
        pytest_private.renew_request(item)
        if self.base_temp:
            path = f"{self.base_temp}-rank{rank.start.rank}"
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            pytest_private.move_base_temp(item.config, path)
        return item
