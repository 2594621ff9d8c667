"""What strict and the simulator say of each faulty program, beside what a run did with it.

The predictions are the tables against which our own tests hold those two, so that they are known
also on a torch which the simulator refuses.
"""

import re
import runpy
from dataclasses import dataclass

_TESTS = "tests/pytest_distgpu"
EITHER = "may fail"
# The first that fits a message gives its kind.
_KINDS = {
    EITHER: r"may hang|undefined|wait\(\)|mismatch|race",
    "hangs": r"hangs|timed out|deadlock|waits in",
    "wrong data": r"swaps data|^(ranks? [-\d, ]+: )?(AssertionError|assert )",
    "crashes": r"killed by|exited with",
    "raises": r".",
}


def by_suite():
    """For each file of programs, what is predicted of each program, in the tool's words."""
    strict = runpy.run_path(f"{_TESTS}/check/test_strict.py")
    simulator = runpy.run_path(f"{_TESTS}/simulate/test_wrong_code.py")
    return {
        f"{_TESTS}/check/suites/wrong_on_nccl.py": {
            name: words for name, (words, _) in strict["EXPECTED"].items()
        },
        f"{_TESTS}/simulate/suites/wrong/test_it.py": simulator["ERRORS"]
        | dict.fromkeys(simulator["RACES"], "a race between streams"),
    }


def kind(message):
    """What a message says that a program does. "" is a pass, and None a program that never ran."""
    if not message:
        return "did not run" if message is None else "passes"
    line = message.splitlines()[0]
    return next(name for name, pattern in _KINDS.items() if re.search(pattern, line))


@dataclass
class Row:
    name: str
    predicted: str
    observed: str | None

    @property
    def agrees(self):
        """None where a race or undefined behaviour is predicted, which no one run can refute."""
        if self.observed is None:
            return False
        if kind(self.predicted) == EITHER:
            return None
        return kind(self.predicted) == kind(self.observed)


def table(rows):
    cells = [("program", "predicted", "observed", "", "first line")]
    for row in rows:
        mark = {True: "agrees", False: "DIFFERS", None: "-"}[row.agrees]
        line = (row.observed or "").partition("\n")[0][:110]
        cells.append((row.name, kind(row.predicted), kind(row.observed), mark, line))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
