"""A rank's copies of the values and the effects of fixtures that ran in the pytest process."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import pytest

from .._core import pickling
from .._core.environment import file_of, is_library
from .._core.errors import BadInput
from .._core.messages import FixtureValue, WantFixture
from .._rank.context import Rank
from . import process_settings, program_state
from .fixture_rules import Key
from .program_state import PLAIN_HOLDERS, Place, Special, StateCopy


@dataclass(frozen=True)
class InModule:
    """A place in one of the user's modules."""

    file: str
    place: Place  # its root is the module's name


@dataclass(frozen=True)
class Delivery:
    """What one or more fixtures gave and did."""

    number: int  # a test's deliveries must be unpacked in order
    # A value for each key. Then pairs of a target and its new value. A target is an `InModule`,
    # the name of one of the test's parameters, or the name of a setting.
    parcel: pickling.Parcel
    keys: list[Key]
    with_teardown: set[Key]  # the unmarked ones whose teardown may look at their value


def ways_out(name: str) -> str:
    return (
        f"Put @pytest_distgpu.per_rank under the @pytest.fixture of {name!r} to run it in each "
        "rank, or @pytest_distgpu.once if the ranks need no more than a copy of its value. The "
        "ini options distgpu_per_rank and distgpu_once do the same."
    )


class ReceivedFixtures:
    """Unpacks one test's deliveries. Closing it takes their effects back, for the next test."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._receiver = pickling.Receiver()
        self._taken = 0
        self._values: dict[Key, object] = {}
        self._with_teardown: set[Key] = set()
        self._settings: dict[process_settings.Name, object] = {}
        self._undo = contextlib.ExitStack()

    def take(self, item: pytest.Function, delivery: Delivery) -> None:
        __tracebackhide__ = True
        try:
            values = self._receiver.unpack(delivery.parcel)
            effects = values[len(delivery.keys) :]
            for target, value in zip(effects[::2], effects[1::2], strict=True):
                if isinstance(target, InModule):
                    self._assign(target, value)
                elif isinstance(target, str):
                    self._write(item.callspec.params, target, value)
                else:
                    self._settings[target] = value
            self._undo.callback(process_settings.apply, process_settings.apply(self._settings))
        except Exception as error:
            names = " or ".join(repr(name) for name, _ in delivery.keys) or "a fixture"
            raise BadInput(
                f"what {names} made in the pytest process cannot be unpickled in a rank "
                f"({error!r}): put @pytest_distgpu.per_rank under its @pytest.fixture"
            ) from None
        self._values.update(zip(delivery.keys, values, strict=False))
        self._with_teardown |= delivery.with_teardown
        self._taken += 1

    def value(self, item: pytest.Function, key: Key) -> object:
        __tracebackhide__ = True
        if key not in self._values:  # asked for with request.getfixturevalue()
            answer = self._rank.ask(WantFixture(*key), FixtureValue)
            if answer.skip:
                pytest.skip(answer.error)
            if answer.value is None:
                pytest.fail(answer.error, pytrace=False)
            for delivery in pickle.loads(answer.value):
                if delivery.number == self._taken:
                    self.take(item, delivery)
        process_settings.apply(self._settings)  # again: pytest has set its own warning filters
        self._settings = {}
        value = self._values[key]
        if key in self._with_teardown and may_record(value):
            snapshot = StateCopy({key[0]: value}, may_record)
            item.addfinalizer(functools.partial(_refuse_records, key[0], snapshot))
        return value

    def close(self) -> None:
        self._undo.close()

    def _assign(self, target: InModule, value: object) -> None:
        module, key = pickling.module_at(target.file, str(target.place[0])), target.place[-1]
        holder: Any = program_state.read(module, target.place[:-1])
        if holder is Special.MISSING:
            raise LookupError(f"it has no {program_state.describe(target.place[:-1])}")
        if key is Special.VALUE:
            self._undo.callback(holder.reset, holder.set(value))
        else:
            self._write(holder, key, value)

    def _write(self, holder: object, key: Hashable, value: object) -> None:
        self._undo.callback(program_state.write, holder, key, program_state.entry(holder, key))
        program_state.write(holder, key, value)


def may_record(value: object) -> bool:
    """Whether something could be noted in `value`. What a test does to a model is no note."""
    import torch

    kind = type(value)
    if issubclass(kind, (tuple, *PLAIN_HOLDERS)):
        return True
    file = file_of(kind.__module__)
    return bool(file) and not is_library(file) and not issubclass(kind, torch.nn.Module)


def _refuse_records(name: str, snapshot: StateCopy) -> None:
    """Fails a test that has noted something for a fixture's teardown, which will not see it."""
    __tracebackhide__ = True
    for place, holder, _, _ in snapshot.changes():
        if isinstance(holder, PLAIN_HOLDERS):
            raise BadInput(
                f"the test changed {program_state.describe(place)} in a copy: fixture {name!r} is "
                f"torn down in the pytest process, and will not see that. {ways_out(name)}"
            )
