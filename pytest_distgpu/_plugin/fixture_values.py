"""Sends the values and the effects of fixtures that run in the pytest process to a test's ranks."""

from __future__ import annotations

import functools
import hashlib
import itertools
import pickle
import unittest
from collections.abc import Collection, Iterator

import pytest

from .._core import pickling
from .._core.errors import BadInput
from .._core.large_values import ValueFile
from .._core.messages import FixtureValue, WantFixture
from .._item import locator, process_settings, program_state, pytest_private
from .._item.fixture_rules import FixtureRules, Key
from .._item.program_state import Special, StateCopy
from .._item.received_fixtures import Delivery, InModule, may_record, ways_out
from .fixture_effects import Effects, EffectWatcher
from .lost_effects import refuse_fakes
from .own_state import Global

_PER_RANK = (
    "Put @pytest_distgpu.per_rank under its @pytest.fixture, or name it in the ini option "
    "distgpu_per_rank, to build it in each rank instead."
)


class FixtureValues:
    """Makes the current test's deliveries. All values are pickled anew for each test."""

    def __init__(self, config: pytest.Config) -> None:
        self.watcher = EffectWatcher(config)
        config.pluginmanager.register(self.watcher, "distgpu-fixture-effects")
        # One for each of a test's deliveries. The next test of the same file uses them again.
        self._files: list[ValueFile] = []

    def begin(
        self, item: pytest.Function, rules: FixtureRules, ran: dict[Key, object], sent: list[Key]
    ) -> Delivery | None:
        """Starts on a test. `ran` has the values of its fixtures, of which ranks need `sent`."""
        __tracebackhide__ = True
        self._item, self._rules = item, rules
        self._sender = pickling.Sender(by_path=locator.own_modules(item))
        self._sent: dict[Key, object] = {}
        item.addfinalizer(self._release)
        self._applied: set[Key] = set()  # the fixtures whose effects have been sent
        self._deliveries: list[Delivery] = []
        self._refusal: str | None = None
        self.advice: list[str] = []  # for the summary
        return self._deliver(ran, {key: ran[key] for key in sent}) if ran else None

    def serve(self, wanted: WantFixture) -> FixtureValue:
        """Runs a fixture that a rank asks for with `request.getfixturevalue()`."""
        key = wanted.name, wanted.depth
        if key not in self._sent and not self._refusal:
            try:
                self._deliver_late(key)
            except (pytest.skip.Exception, unittest.SkipTest) as skip:
                return FixtureValue(None, str(skip), skip=True)
            except (BadInput, pickle.PicklingError) as error:
                self._refusal = f"fixture {key[0]!r} was asked for during the test: {error}"
            except (Exception, pytest.fail.Exception) as error:
                raised = f"fixture {key[0]!r} raised in the pytest process: {error!r}"
                return FixtureValue(None, raised)
        if key not in self._sent:
            return FixtureValue(None, self._refusal or "")
        return FixtureValue(pickle.dumps(self._deliveries))

    def _release(self) -> None:
        """Lets go of the values, which may be large, or may clean up when they are collected."""
        self._sent.clear()
        self._sender.clear_memo()
        del self._sender

    def _deliver_late(self, key: Key) -> None:
        before = {sent: self._digest(sent) for sent in self._sent}
        value = pytest_private.fixture_value(self._item, *key)
        for sent, digest in before.items():
            if self._digest(sent) != digest:
                raise BadInput(
                    f"it changed the value of {sent[0]!r}, of which the ranks already have a "
                    "copy. Make it an argument of the test."
                )
        self._deliver([key], {key: value})

    def _digest(self, key: Key) -> bytes:
        modules = locator.own_modules(self._item)
        pickled = pickling.dumps(self._sent[key], repr(key[0]), _PER_RANK, by_path=modules)
        return hashlib.sha256(pickled).digest()

    def _deliver(self, ran: Collection[Key], values: dict[Key, object]) -> Delivery:
        __tracebackhide__ = True
        watched = self.watcher.effects
        unmarked = {k: watched[d] for k, d in self._rules.unmarked(ran).items() if d in watched}
        for (name, _), effects in unmarked.items():
            if effects.lost:
                raise BadInput(
                    f"fixture {name!r} {effects.lost}, but it runs in the pytest process, and "
                    f"that does not reach the ranks. {ways_out(name)}"
                )
            effects.relied_on = True
            if effects.rank_variable:
                self.advice.append(
                    f"fixture {name!r} of {{}} uses {effects.rank_variable} but ran in the pytest "
                    "process; @pytest_distgpu.per_rank runs it in each rank, and "
                    "@pytest_distgpu.once keeps it"
                )
        for key, value in values.items():
            what = f"fixture {key[0]!r} runs in the pytest process, and its value"
            if key in unmarked:
                self._sender.add(value, what, ways_out(key[0]), refuse_fakes)
                if may_record(value):
                    as_sent = StateCopy({key[0]: value}, may_record)
                    self._item.addfinalizer(functools.partial(_refuse_changes, key[0], as_sent))
            else:
                self._sender.add(value, what, _PER_RANK)
        for key in sorted(unmarked.keys() - self._applied):
            self._add_effects(key[0], unmarked[key], is_sent=key in values)
        number = len(self._deliveries)
        with_teardown = {key for key, effects in unmarked.items() if effects.has_teardown}
        parcel = self._sender.pack(self._file(number))
        self._deliveries.append(Delivery(number, parcel, list(values), with_teardown))
        self._sent |= values
        self._applied |= unmarked.keys()
        return self._deliveries[-1]

    def _add_effects(self, name: str, effects: Effects, is_sent: bool) -> None:
        __tracebackhide__ = True

        def add(target: object, value: object, what: str) -> None:
            __tracebackhide__ = True
            what = f"fixture {name!r} runs in the pytest process, and sets {what}, which"
            for part in (target, value):
                self._sender.add(part, what, ways_out(name), refuse_fakes)

        # A global that is the fixture's value becomes its copy, and so they stay one object.
        places = effects.own.changed + (effects.own.holders if is_sent else [])
        parameters = getattr(getattr(self._item, "callspec", None), "params", {})
        for module, (file, *path) in itertools.chain(places, self._sharing(effects)):
            place = module.__name__, *path
            holder = program_state.read(module, place[:-1])
            if holder is not Special.MISSING:  # else a later fixture has removed it
                value = program_state.entry(holder, place[-1])
                add(InModule(str(file), place), value, program_state.describe(place))
                for argument in (n for n, parameter in parameters.items() if parameter is value):
                    add(argument, value, program_state.describe(place))
        now = process_settings.current() if effects.settings else {}
        for setting in effects.settings:
            add(setting, now.get(setting), program_state.describe(setting))

    def _sharing(self, effects: Effects) -> Iterator[Global]:
        """Yields each place that holds a tensor which has been sent, also for an earlier place."""
        left = effects.own.with_tensors
        while shared := [pair for pair in left if self._sender.has_sent_any(pair[0])]:
            left = [pair for pair in left if not self._sender.has_sent_any(pair[0])]
            for _, places in shared:
                yield from places

    def _file(self, number: int) -> ValueFile:
        if number == len(self._files):
            self._files.append(ValueFile())
            module = self._item.getparent(pytest.Module) or self._item
            module.addfinalizer(lambda: self._files.pop().close())
        return self._files[number]


def _refuse_changes(name: str, as_sent: StateCopy) -> None:
    """Fails a test during which a value changed here, as a server's list of requests does."""
    __tracebackhide__ = True
    for change in as_sent.changes():
        raise BadInput(
            f"{program_state.describe(change.place)} changed in the pytest process during the "
            f"test, and the ranks had a copy of fixture {name!r} from before. {ways_out(name)}"
        )
