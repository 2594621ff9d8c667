"""Reads its rank and the size, for more ranks than there may be templates."""

import contextlib
import os

import psutil
import pytest

PLACE = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")


@pytest.mark.world_size(2, 9)
def test_true_place(rank, world_size):
    assert PLACE == (str(rank), str(world_size))  # noqa: SIM300


def test_templates_are_bounded():
    ours = [p for p in psutil.process_iter(["cwd", "ppid"]) if p.info["cwd"] == os.getcwd()]
    templates = {}
    for process in ours:
        with contextlib.suppress(ProcessLookupError):  # a rank that was on its way out
            if os.getsid(process.pid) == process.pid:
                templates[process.pid] = process.info["ppid"]
    assert sum(parent in templates for parent in templates.values()) == 8
