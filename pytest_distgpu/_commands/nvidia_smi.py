"""A stand-in for `nvidia-smi`. Like the real one, it ignores CUDA_VISIBLE_DEVICES."""

from __future__ import annotations

import argparse
import sys
import time
from typing import NamedTuple

from .._core import simulation
from .._simulate import nvml

# Exit statuses, from the section RETURN VALUE of nvidia-smi(1).
_BAD_ARGUMENT, _NOT_FOUND, _NO_DRIVER = 2, 6, 9
_ALIASES = {
    "gpu_name": "name",
    "gpu_uuid": "uuid",
    "gpu_serial": "serial",
    "gpu_bus_id": "pci.bus_id",
    "clocks.sm": "clocks.current.sm",
    "clocks.gr": "clocks.current.graphics",
    "clocks.mem": "clocks.current.memory",
    "clocks.max.mem": "clocks.max.memory",
}
_WIDTH = 89


class _Field(NamedTuple):
    value: object
    unit: str = ""


class _Refused(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


def _fields(gpu: int, machine: simulation.Simulation) -> dict[str, _Field]:
    mebibytes = machine.memory >> 20
    return {
        "timestamp": _Field(time.strftime("%Y/%m/%d %H:%M:%S.000")),
        "driver_version": _Field(nvml.DRIVER_VERSION),
        "count": _Field(machine.gpus),
        "index": _Field(gpu),
        "name": _Field(nvml.NAME),
        "uuid": _Field(nvml.name_by_uuid(gpu)),
        "serial": _Field(f"{gpu:013}"),
        "pci.bus_id": _Field(f"00000000:{gpu + 1:02X}:00.0"),
        "compute_cap": _Field("{}.{}".format(*nvml.CAPABILITY)),
        "compute_mode": _Field("Default"),
        "persistence_mode": _Field("Enabled"),
        "display_active": _Field("Disabled"),
        "display_mode": _Field("Disabled"),
        "mig.mode.current": _Field("Disabled"),
        "pstate": _Field("P0"),
        "memory.total": _Field(mebibytes, "MiB"),
        "memory.reserved": _Field(0, "MiB"),
        "memory.used": _Field(0, "MiB"),
        "memory.free": _Field(mebibytes, "MiB"),
        "utilization.gpu": _Field(0, "%"),
        "utilization.memory": _Field(0, "%"),
        "fan.speed": _Field(0, "%"),
        "temperature.gpu": _Field(nvml.CELSIUS),
        "temperature.memory": _Field(nvml.CELSIUS),
        "power.draw": _Field(f"{nvml.WATTS:.2f}", "W"),
        "power.limit": _Field(f"{nvml.MOST_WATTS:.2f}", "W"),
        "power.max_limit": _Field(f"{nvml.MOST_WATTS:.2f}", "W"),
        "clocks.current.sm": _Field(nvml.CLOCK_MHZ, "MHz"),
        "clocks.current.graphics": _Field(nvml.CLOCK_MHZ, "MHz"),
        "clocks.current.memory": _Field(nvml.MEMORY_CLOCK_MHZ, "MHz"),
        "clocks.max.sm": _Field(nvml.CLOCK_MHZ, "MHz"),
        "clocks.max.graphics": _Field(nvml.CLOCK_MHZ, "MHz"),
        "clocks.max.memory": _Field(nvml.MEMORY_CLOCK_MHZ, "MHz"),
    }


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "nvidia-smi",
        description="pytest-distgpu's stand-in, for simulated GPUs",
        allow_abbrev=False,
    )
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id", help="indexes, UUIDs or bus ids, separated by commas")
    parser.add_argument("--query-gpu", metavar="FIELDS")
    parser.add_argument("--query-compute-apps", metavar="FIELDS", help="lists no process")
    parser.add_argument("--format", default="csv", help="csv[,noheader][,nounits]")
    try:
        print("".join(f"{line}\n" for line in _answer(parser.parse_args(arguments))), end="")
    except _Refused as refusal:
        print(refusal, file=sys.stderr)
        return refusal.status
    return 0


def _answer(asked: argparse.Namespace) -> list[str]:
    if (machine := simulation.inherited()) is None:
        raise _Refused(_NO_DRIVER, f"No GPUs are simulated here: {simulation.VARIABLE} is not set.")
    gpus = [_fields(gpu, machine) for gpu in range(machine.gpus)]
    if asked.id is not None:
        gpus = [_find(gpus, name) for name in _split(asked.id)]
    if asked.list_gpus:
        return [f"GPU {g['index'].value}: {nvml.NAME} (UUID: {g['uuid'].value})" for g in gpus]
    style = _split(asked.format)
    if asked.query_compute_apps is not None:
        return [] if "noheader" in style else [", ".join(_split(asked.query_compute_apps))]
    if asked.query_gpu is not None:
        return _csv(gpus, [_ALIASES.get(name, name) for name in _split(asked.query_gpu)], style)
    return _table(gpus)


def _split(text: str) -> list[str]:
    return [word.strip().lower() for word in text.split(",")]


def _find(gpus: list[dict[str, _Field]], name: str) -> dict[str, _Field]:
    for gpu in gpus:
        if name in (str(gpu[key].value).lower() for key in ("index", "uuid", "pci.bus_id")):
            return gpu
    raise _Refused(_NOT_FOUND, "No devices were found")


def _csv(gpus: list[dict[str, _Field]], names: list[str], style: list[str]) -> list[str]:
    for name in names:
        if name not in gpus[0]:
            raise _Refused(
                _BAD_ARGUMENT,
                f'Field "{name}" is not a valid field to query.\n'
                f"Simulated GPUs have: {', '.join(gpus[0])}",
            )

    def heading(name: str) -> str:
        unit = gpus[0][name].unit
        return f"{name} [{unit}]" if unit else name

    def cell(field: _Field) -> str:
        if "nounits" in style or not field.unit:
            return str(field.value)
        return f"{field.value} {field.unit}"

    rows = [", ".join(cell(gpu[name]) for name in names) for gpu in gpus]
    return rows if "noheader" in style else [", ".join(map(heading, names)), *rows]


def _table(gpus: list[dict[str, _Field]]) -> list[str]:
    def whole(text: str) -> str:
        return f"| {text:<{_WIDTH - 2}} |"

    def row(first: str, second: str, third: str) -> str:
        return f"| {first:<39} | {second:>22} | {third:>20} |"

    rule = f"+{'-' * _WIDTH}+"
    versions = f"Driver Version: {nvml.DRIVER_VERSION}      CUDA Version: {nvml.CUDA_VERSION}"
    lines = [time.ctime(), rule, whole(f"NVIDIA-SMI {nvml.DRIVER_VERSION:<20} {versions}"), rule]
    lines += [
        row("GPU  Name                 Persistence-M", "Bus-Id          Disp.A", "ECC"),
        row("Fan  Temp   Perf          Pwr:Usage/Cap", "Memory-Usage", "GPU-Util  Compute M."),
        f"|{'=' * _WIDTH}|",
    ]
    for gpu in gpus:
        index, bus, total = (gpu[key].value for key in ("index", "pci.bus_id", "memory.total"))
        state = f"N/A   {nvml.CELSIUS}C    P0            {nvml.WATTS:>4}W / {nvml.MOST_WATTS:>4}W"
        lines += [
            row(f"{index:>3}  {nvml.NAME:<31} On", f"{bus} Off", "0"),
            row(state, f"0MiB / {total:>6}MiB", "0%      Default"),
            rule,
        ]
    return [*lines, "", rule, whole("Processes: not listed for simulated GPUs"), rule]
