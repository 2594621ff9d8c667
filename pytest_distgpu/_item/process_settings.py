"""The settings of Python, NumPy and torch that a fixture can change for its ranks.

A library may change one for its own ends, as when it sets its logger's level. So these are carried
to the ranks, which does no harm, where a refusal could be a false alarm.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# A module, one of its kinds of setting, and the name of one setting of that kind.
Name = tuple[str, str, Any]
_BLANK_LOGGER = {"level": logging.NOTSET, "propagate": True, "disabled": False, "filters": []}
_DECIMAL = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")


class _Kind(NamedTuple):
    read: Callable[[Any], Mapping[Any, object]]  # given the module
    write: Callable[[Any, Any, Any], object]  # given the module, a name and a value


def _single(getter: str, setter: str) -> _Kind:
    return _Kind(
        lambda module: {getter: getattr(module, getter)()},
        lambda module, _, value: getattr(module, setter)(value),
    )


def _keywords(getter: str, setter: str) -> _Kind:
    read = operator.methodcaller(getter)
    return _Kind(
        read,
        # All of them: to set any of NumPy's print options clears its formatter.
        lambda module, name, value: getattr(module, setter)(**read(module) | {name: value}),
    )


def _read_loggers(_: object) -> dict[Any, object]:
    """What differs from a new logger's settings, so that to make one changes nothing."""
    found: dict[Any, object] = {}
    for name, logger in [("", logging.root), *logging.root.manager.loggerDict.items()]:
        for attribute, blank in _BLANK_LOGGER.items():
            if (value := getattr(logger, attribute, blank)) != blank:
                found[name, attribute] = [*value] if isinstance(value, list) else value
    return found


def _write_logger(_: object, name: tuple[str, str], value: Any) -> None:
    logger, attribute = logging.getLogger(name[0]), name[1]
    if value is None:
        value = _BLANK_LOGGER[attribute]
    setattr(logger, attribute, [*value] if isinstance(value, list) else value)
    logger.setLevel(logger.level)  # clears the caches of all loggers


def _write_filters(warnings: Any, _: object, filters: list[object]) -> None:
    warnings.resetwarnings()
    warnings.filters.extend(filters)


def _read_options(config: Any) -> dict[str, object]:
    """The plain options of one of torch's config modules (torch/utils/_config_module.py)."""
    options = config.get_config_copy().items()
    return {name: value for name, value in options if isinstance(value, int | float | str | None)}


_KINDS = {
    ("logging", "loggers"): _Kind(_read_loggers, _write_logger),
    ("logging", "disable"): _Kind(
        lambda logging: {"level": logging.root.manager.disable},
        lambda logging, _, level: logging.disable(level),
    ),
    ("warnings", "filters"): _Kind(lambda module: {"all": [*module.filters]}, _write_filters),
    ("sys", "recursion"): _single("getrecursionlimit", "setrecursionlimit"),
    ("socket", "timeout"): _single("getdefaulttimeout", "setdefaulttimeout"),
    ("locale", "locale"): _Kind(
        lambda module: {module.LC_ALL: module.setlocale(module.LC_ALL)},
        lambda module, category, value: module.setlocale(category, value),
    ),
    ("decimal", "context"): _Kind(
        lambda decimal: {name: getattr(decimal.getcontext(), name) for name in _DECIMAL},
        lambda decimal, name, value: setattr(decimal.getcontext(), name, value),
    ),
    ("decimal", "traps"): _Kind(
        lambda decimal: dict(decimal.getcontext().traps),
        lambda decimal, signal, on: decimal.getcontext().traps.__setitem__(signal, on),
    ),
    ("numpy", "errors"): _keywords("geterr", "seterr"),
    ("numpy", "printing"): _keywords("get_printoptions", "set_printoptions"),
    ("torch._tensor_str", "printing"): _Kind(
        lambda module: {n: getattr(module.PRINT_OPTS, n) for n in module.PRINT_OPTS.__match_args__},
        lambda module, name, value: setattr(module.PRINT_OPTS, name, value),
    ),
    ("torch._dynamo.config", "options"): _Kind(_read_options, setattr),
    ("torch._functorch.config", "options"): _Kind(_read_options, setattr),
    ("torch._inductor.config", "options"): _Kind(_read_options, setattr),
}


def current() -> dict[Name, object]:
    """The settings of the modules that are imported. One that is not listed has the value None."""
    found: dict[Name, object] = {}
    for (module, kind), (read, _) in _KINDS.items():
        with contextlib.suppress(KeyError, AttributeError):  # not imported, or only in part
            found |= {(module, kind, n): value for n, value in read(sys.modules[module]).items()}
    return found


def differences(before: Mapping[Name, object], after: Mapping[Name, object]) -> set[Name]:
    return {name for name in {*before, *after} if before.get(name) != after.get(name)}


def apply(settings: Mapping[Name, object]) -> dict[Name, object]:
    """Sets these, and returns the values that they had."""
    earlier = {}
    for (module, kind, name), value in settings.items():
        read, write = _KINDS[module, kind]
        imported = importlib.import_module(module)
        earlier[module, kind, name] = read(imported).get(name)
        write(imported, name, value)
    return earlier
