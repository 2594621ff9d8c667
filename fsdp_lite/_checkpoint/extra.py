"""The objects of `extra=`, each of which is saved as one record."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from .pieces import Key

if TYPE_CHECKING:
    from .reader import Reader  # it imports DCP, which is slow


class Stateful(Protocol):
    def state_dict(self) -> object: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Extra:
    def __init__(self, objects: Mapping[str, Stateful] | None) -> None:
        if objects is None:
            objects = {}
        if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
            raise TypeError(
                'extra must map names to objects, as in extra={"scheduler": scheduler}, '
                f"not {objects!r}."
            )
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise TypeError(
                    f"extra[{name!r}] must have state_dict() and load_state_dict(), which "
                    f"{type(value).__name__} has not. Pass the object itself and not its state, "
                    "and keep plain values in a class with those two methods."
                )
        # In one order on every rank, since the methods of a wrapped model are collectives.
        self._objects = {("extra", name): objects[name] for name in sorted(objects)}

    def contents(self) -> dict[Key, object]:
        return {key: value.state_dict() for key, value in self._objects.items()}

    def read(self, reader: Reader) -> dict[Key, object]:
        saved = [key for key in reader.keys if key[0] == "extra"]
        if problems := [f"{key[1]!r} was not saved" for key in self._objects if key not in saved]:
            names = ", ".join(repr(key[1]) for key in saved) or "no extra objects"
            fix = f"The checkpoint has {names}. Leave the others out of extra."
            raise reader.mismatch("extra objects", problems, fix)
        reader.require_portable("extra objects", self._objects, "Or leave that out of extra.")
        return {key: reader.value(key, keep_on_gpu=True) for key in self._objects}

    def apply(self, staged: Mapping[Key, object]) -> None:
        for key, value in self._objects.items():
            value.load_state_dict(staged[key])

    @contextlib.contextmanager
    def restored_on_error(self) -> Iterator[None]:
        before = []
        for value in self._objects.values():
            with contextlib.suppress(Exception):  # some have no state until they are first used
                before.append((value, copy.deepcopy(value.state_dict())))
        try:
            yield
        except BaseException:
            for value, state in before:
                with contextlib.suppress(Exception):  # it may be what raised in the first place
                    value.load_state_dict(state)
            raise
