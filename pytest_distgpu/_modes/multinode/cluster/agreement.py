"""Whether the nodes can work together, from what each said of itself."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator, Sequence

from .messages import Machine, NodeHello

_SHOWN = 20  # tests, on each side of a difference


def name(node: int, machine: Machine | None) -> str:
    return f"node {node} ({machine.host})" if machine else f"node {node}"


def objections(hellos: Sequence[NodeHello], leader_selects: bool = False) -> list[str]:
    """The reasons why the nodes cannot run together, if there are any.

    With `leader_selects`, node 0 has chosen its tests by its own cache, so followers may have more.
    """
    names = [name(node, hello.machine) for node, hello in enumerate(hellos)]
    alike: dict[tuple[str, ...], list[str]] = {}
    for who, hello in zip(names[1:], hellos[1:], strict=True):
        if lines := tuple(_differences(hellos[0], hello, leader_selects)):
            alike.setdefault(lines, []).append(who)
    found = [
        "\n".join([f"{names[0]} and {', '.join(who)} differ (- node 0, + the other):", *lines])
        for lines, who in alike.items()
    ]
    if found:
        found.append("Give every node the same files, packages and arguments.")
    for (one, first), (other, second) in itertools.combinations(enumerate(hellos), 2):
        shared = set(first.machine.gpus) & set(second.machine.gpus)
        if shared and first.machine.host == second.machine.host:
            found.append(
                f"{names[one]} and {names[other]} both see GPU {min(shared)}: "
                "give each its own in CUDA_VISIBLE_DEVICES."
            )
    return found


def _differences(leader: NodeHello, other: NodeHello, leader_selects: bool) -> Iterator[str]:
    for sign, here, there in (("-", leader, other), ("+", other, leader)):
        for setting, value in here.settings:
            if (setting, value) not in there.settings:
                yield f"{sign} {setting} = {value}"
        if here is other and leader_selects:
            continue
        only = sorted(set(here.tests) - set(there.tests))
        yield from (f"{sign} {test}" for test in only[:_SHOWN])
        if len(only) > _SHOWN:
            yield f"{sign} and {len(only) - _SHOWN} more"
        for where, text in here.errors:
            if where not in dict(there.errors):
                yield f"{sign} error collecting {where}:\n{textwrap.indent(text, '    ')}"
