"""Follows the README's first test and the tutorial, and checks the output that they show.

Each command sees the files as the page has them by then. To save imports of torch, those states
are packages of one project, which runs once on CPU and once on simulated GPUs.
"""

import re
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SIMULATE = "--distgpu-simulate-gpus=4"
# With the file that a diff changes, which the sentence before it names.
BLOCK = re.compile(r"(?:In\s`(\S+)`:\n\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Lines that are left out, that describe the whole run, or whose last digits depend on the CPU.
NOT_COMPARED = re.compile(r"\s*\.\.\.$|distgpu: |E +wrapped: ")


@dataclass
class Step:
    """A command, the files at that point, and the lines that the page shows below it."""

    package: str  # shared by commands between which no code changes
    arguments: list
    files: dict
    shown: list


def patched(text, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert text.count(old) == 1, diff
    return text.replace(old, new)


def read_steps(page):
    files = {}
    for number, (changed, kind, block) in enumerate(BLOCK.findall(page.read_text("utf-8"))):
        first, *rest = block.splitlines()
        if kind in ("python", "diff"):
            package = f"{page.stem}_{number}"
        if kind in ("python", "ini"):
            files[first.removeprefix("# ")] = block
        elif kind == "diff":
            files[changed] = patched(files[changed], block)
        elif kind == "console" and "examples/" not in first:  # ci/demo runs the examples
            yield Step(package, first.split()[2:], dict(files), rest)


STEPS = [*read_steps(ROOT / "README.md"), *read_steps(ROOT / "docs" / "plugin" / "tutorial.md")]


@pytest.fixture(scope="module")
def runs(make_suite):
    """By whether the GPUs are simulated."""
    suite = make_suite({"pytest.ini": STEPS[-1].files["pytest.ini"]})
    selected = {False: set(), True: {SIMULATE}}
    for step in STEPS:
        sources = {name: text for name, text in step.files.items() if name.endswith(".py")}
        for name, text in {"__init__.py": "", **sources}.items():
            suite.write({f"{step.package}/{name}": text.replace("from train ", "from .train ")})
        named = [f"{step.package}/{word}" for word in step.arguments if word in sources]
        selected[SIMULATE in step.arguments].update(named or [step.package])
    runs = {
        key: suite.run("--tb=short", *sorted(words), dynamo=True) for key, words in selected.items()
    }
    for kept in set(re.findall(r"add replay='(.*)' to this call", runs[False].output)):
        shutil.rmtree(kept)
    return runs


@pytest.mark.parametrize("step", STEPS, ids=lambda step: " ".join(step.arguments))
def test_a_command_prints_what_the_page_shows(runs, step):
    run = runs[SIMULATE in step.arguments]
    reports = [
        report
        for report in run.reports
        if report["nodeid"].startswith(f"{step.package}/")
        and (report["when"] == "call" or report["outcome"] != "passed")
    ]
    *lines, totals = step.shown
    counts = {word: int(n) for n, word in re.findall(r"(\d+) (passed|failed|skipped)", totals)}
    assert counts
    assert Counter(report["outcome"] for report in reports) == counts, run.output
    printed = "\n".join(report["text"] for report in reports).replace(f"{step.package}/", "")
    assert [line for line in lines if line not in printed and not NOT_COMPARED.match(line)] == []
