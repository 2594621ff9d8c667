"""What our models of NCCL and CUDA say of each program, beside what a run did with it.

The predictions are the tables against which our own tests hold the check and the simulator.
"""

import re
import runpy
from dataclasses import dataclass

_TESTS = "tests/pytest_distgpu"
NCCL_PROGRAMS = f"{_TESTS}/check/suites/nccl_programs.py"
# Each of its tests expects one of the errors that the simulator raises, and so should pass.
CUDA_ERRORS = f"{_TESTS}/simulate/suites/sound/test_cuda_errors.py"
SKIPPED = "skipped"

# What a run may show of each effect. No one run can refute those that have None.
_SHOWS_AS = {
    "passes": {"passes"},
    "raises": {"raises"},
    "hangs": {"hangs"},
    "wrong data": {"wrong data"},
    "raises or hangs": {"raises or hangs", "raises", "hangs", "crashes"},
    "may hang": None,
    "undefined": None,
    "races": None,
}
# The first that fits the first line of a failure says what the program did.
_OUTCOMES = {
    "races": r"wait\(\)|race",
    "raises or hangs": r"raises or hangs",
    "wrong data": r"(wrong|swaps) data|layout|^(ranks? [-\d, ]+: )?(AssertionError|assert )",
    "undefined": r"undefined|mismatch",
    "may hang": r"may hang",
    "hangs": r"hangs|timed out|deadlock|waits in",
    "crashes": r"killed by|exited with",
    "raises": r".",
}


def by_suite():
    """For each file of programs, the effect that is predicted for each test, by its name."""
    nccl = {}
    for name, prediction in runpy.run_path(NCCL_PROGRAMS)["PREDICTIONS"].items():
        nccl[name] = prediction.effect
        nccl[name.replace("wrong]", "sound]")] = "passes"
    tables = runpy.run_path(f"{_TESTS}/simulate/test_wrong_code.py")
    cuda = {f"test_{name}": outcome(words) for name, words in tables["ERRORS"].items()}
    del cuda["test_race_in_another_library"]  # it needs a package that its own test writes
    cuda |= {f"test_{name}": "races" for name in tables["RACES"]}
    return {NCCL_PROGRAMS: nccl, f"{_TESTS}/simulate/suites/wrong/test_it.py": cuda}


def errors():
    """For each of NCCL's programs that raises, words of the error."""
    predicted = runpy.run_path(NCCL_PROGRAMS)["PREDICTIONS"]
    return {name: prediction.error for name, prediction in predicted.items()}


def outcome(message):
    """What a test's message says that it did. "" is a pass, and None a test that never ran."""
    if message is None:
        return "did not run"
    if message in ("", SKIPPED):
        return message or "passes"
    line = message.splitlines()[0]
    return next(name for name, pattern in _OUTCOMES.items() if re.search(pattern, line))


@dataclass
class Row:
    name: str
    predicted: str
    message: str | None
    error: str = ""  # words that the message must have, so that no other error passes for it

    @property
    def agrees(self):
        """None where the run can say nothing of the prediction."""
        if self.message is None:
            return False
        if _SHOWS_AS[self.predicted] is None or self.message == SKIPPED:
            return None
        return outcome(self.message) in _SHOWS_AS[self.predicted] and self.error in self.message


def table(rows):
    cells = [("program", "predicted", "observed", "", "first line")]
    for row in rows:
        mark = {True: "agrees", False: "DIFFERS", None: "-"}[row.agrees]
        line = (row.message or "").partition("\n")[0][:110]
        name = row.name.removeprefix("test_")
        cells.append((name, row.predicted, outcome(row.message), mark, line))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def share(rows, machine):
    """The line that says on how many of the programs we agree with `machine`."""
    verdicts = [row.agrees for row in rows if row.agrees is not None]
    percent = f" ({sum(verdicts) / len(verdicts):.0%})" if verdicts else ""
    return (
        f"We agree with {machine} on {sum(verdicts)} of {len(verdicts)} programs{percent}. "
        f"{len(rows) - len(verdicts)} more race, are undefined or were skipped."
    )
