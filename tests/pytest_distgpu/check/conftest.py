import inspect

import pytest

from pytest_distgpu import RankFailure, run


class Report(str):
    """The text of a failure."""

    @property
    def summary(self):
        return self.splitlines()[0]


@pytest.fixture
def failure():
    """Runs a function on gloo ranks, and gives the report of its failure."""

    def fail(fn, *args, world_size=2, timeout=60, **options):
        with pytest.raises(RankFailure) as caught:
            run(fn, world_size=world_size, args=args, device="cpu", timeout=timeout, **options)
        print(caught.value)
        report = Report(caught.value)
        report.rank = caught.value.rank
        return report

    return fail


@pytest.fixture
def line_of():
    """Gives ":LINE" for the one line of a function that holds some text."""

    def find(fn, text):
        lines, first = inspect.getsourcelines(fn)
        (number,) = [number for number, line in enumerate(lines, first) if text in line]
        return f":{number}"

    return find
