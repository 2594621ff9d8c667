"""The command-line options and their ini twins."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

from .._core import settings as _settings
from .._core.errors import BadInput
from .._core.settings import Settings, gpu_count, modules, names
from .._item import pytest_private

Reader = Callable[[str, Any], Any]
_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")


def _typed(kind: Callable[[str], object], value: object) -> object:
    try:
        return kind(value) if isinstance(value, str) else value
    except ValueError:
        return value  # the caller's check has the better message


def _count(what: str, value: object) -> int:
    return _settings.count(what, _typed(int, value))


def _or_off(read: Reader) -> Reader:
    """`read`, but 0, off, false and no give None, so that the command line can overrule a file."""

    def read_or_off(what: str, value: object) -> object:
        if str(value).strip().lower() in _FALSE:
            return None
        return read(what, value)

    return read_or_off


def _seconds(what: str, value: object) -> float:
    return _settings.seconds(what, _typed(float, value))


def _seed(what: str, value: object) -> int:
    number = _typed(int, value)
    if isinstance(number, bool) or not isinstance(number, int):
        raise BadInput(f"{what} is {value!r}: use a whole number as the seed, such as 1")
    return number


def _flag(what: str, value: object) -> bool:
    return _settings.choice(what, str(value), (*_TRUE, *_FALSE)) in _TRUE


@dataclass(frozen=True)
class _Option:
    """An option, which is a field of `Settings` unless it is a mode."""

    name: str
    read: Reader
    help: str
    metavar: str | None = None  # None for a flag
    ini_only: bool = False
    mode: bool = False  # it loads `_modes/NAME/plugin.py`

    @property
    def flag(self) -> str:
        return f"--distgpu-{self.name.replace('_', '-')}"

    @property
    def ini(self) -> str:
        return f"distgpu_{self.name}"


def _choice(name: str, choices: tuple[str, ...], help: str, ini_only: bool = False) -> _Option:
    read = functools.partial(_settings.choice, choices=choices)
    return _Option(name, read, f"{help} (default: {choices[0]})", "|".join(choices), ini_only)


_OPTIONS = (
    _choice("device", _settings.DEVICES, "where ranks run; auto takes a GPU each if it can"),
    _choice("missing_gpu", ("skip", "fail", "cpu", "share"), "what a test that lacks GPUs does"),
    _Option(
        "backend",
        functools.partial(_settings.choice, choices=_settings.BACKENDS),
        "the backend of a GPU test that names none (default: nccl if it asks for GPUs, else both)",
        "|".join(_settings.BACKENDS),
    ),
    _Option("timeout", _seconds, "time limit of a distributed test (default: 300)", "SECONDS"),
    _choice("start", ("auto", "fresh", "spawn"), "how ranks start"),
    _Option("no_check", _flag, "do not check collectives for mismatches and deadlocks"),
    _Option("strict", _flag, "apply NCCL's rules also to tests that ask for the CPU or gloo"),
    _Option("jitter", _or_off(_seed), "delay ranks by seeded amounts, to bring out races", "SEED"),
    _Option("reuse", _flag, "keep ranks and their group between passing tests of one size"),
    _Option("debug", _flag, "log what the harness does to a file, which the summary names"),
    _Option("simulate_gpus", _or_off(gpu_count), "seem to have N GPUs and NCCL", "N", mode=True),
    _Option("gpu_memory", _settings.byte_size, "of each simulated GPU (default: 80GiB)", "SIZE"),
    _Option("torch_suites", _flag, "run torch's MultiProcessTestCase on our ranks", mode=True),
    _Option(
        "unmarked",
        _or_off(_count),
        "run unmarked tests on N ranks, as torchrun would",
        "N",
        mode=True,
    ),
    _Option("multinode", _flag, "span the machines on which torchrun started pytest", mode=True),
    _Option("world_size", _count, "ranks of a test that gives no size (default: 2)", ini_only=True),
    _Option("max_world_size", _count, "most ranks of one test (default: 64)", ini_only=True),
    _choice("tmp_path", ("shared", "per_rank"), "whether ranks share tmp_path", ini_only=True),
    _Option("preload", names, "modules to import once, before ranks are forked", ini_only=True),
    _Option("per_rank", names, "fixtures that run in each rank", ini_only=True),
    _Option("once", names, "fixtures that run in the pytest process", ini_only=True),
    _Option("allow_races_in", modules, "modules whose stream races fail no test", ini_only=True),
    _Option("claim_marks", _flag, "act on marks that the project registers too", ini_only=True),
)


def add(parser: pytest.Parser) -> None:
    group = parser.getgroup("distgpu", "distributed PyTorch tests")
    for option in _OPTIONS:
        parser.addini(option.ini, option.help, default="")
        if option.metavar and not option.ini_only:
            group.addoption(option.flag, metavar=option.metavar, help=option.help)
        elif not option.ini_only:
            group.addoption(option.flag, action="store_true", default=None, help=option.help)


def read(config: pytest.Config) -> Settings:
    """All options. A bad one is a usage error."""
    try:
        return _read(config)
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None


def value(config: pytest.Config, name: str) -> Any:
    """One option, or None. This works before conftest files are loaded."""
    (option,) = (option for option in _OPTIONS if option.name == name)
    given = getattr(config.option, option.ini, None)
    if given is None:
        given = getattr(config.known_args_namespace, option.ini, None)
    try:
        if given is not None:
            return option.read(option.flag, given)
        given = pytest_private.ini_value(config, option.ini)
        if given == "":
            return _inherited(name)
        return option.read(f"the ini option {option.ini}", given)
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None


def _inherited(name: str) -> int | None:
    """A pytest that `distgpu run` or a simulated test has started is on a simulated machine too."""
    if not os.environ.get("DISTGPU_SIMULATION"):  # checked first, to spare plain runs the import
        return None
    from .._core import simulation

    given = simulation.inherited()
    assert given is not None
    return {"simulate_gpus": given.gpus, "gpu_memory": given.memory}.get(name)


def modes(config: pytest.Config) -> dict[str, Any]:
    """The value of each mode that is on."""
    values = {option.name: value(config, option.name) for option in _OPTIONS if option.mode}
    return {name: given for name, given in values.items() if given}


def _read(config: pytest.Config) -> Settings:
    values = {option.name: value(config, option.name) for option in _OPTIONS if not option.mode}
    given = {name: found for name, found in values.items() if found is not None}
    settings = Settings(**given, modes=modes(config))
    if values["world_size"]:
        _settings.world_size("distgpu_world_size", values["world_size"], settings)
    if settings.strict and settings.no_check:
        raise BadInput(
            "--distgpu-strict needs the collective check: drop it, or drop --distgpu-no-check "
            "(either may come from the ini file)"
        )
    if both := set(settings.per_rank) & set(settings.once):
        raise BadInput(f"{min(both)!r} is in distgpu_per_rank and in distgpu_once: keep one")
    if "distgpu" in (name.strip() for name in config.option.plugins):
        settings = dataclasses.replace(settings, claim_marks=True)
    return settings
