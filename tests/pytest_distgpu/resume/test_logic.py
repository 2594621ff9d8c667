"""States, samples and the comparison of results, with no ranks."""

import dataclasses
import os
import stat

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_distgpu._core.messages import Frame
from pytest_distgpu._resume import crash_points, report, states
from pytest_distgpu._resume.in_rank import flatten
from pytest_distgpu._resume.recording import Change, FileCall, Writer
from pytest_distgpu._resume.results import Tolerance, first_difference
from pytest_distgpu._resume.states import PathEntry, Scanner


def test_a_restored_state_has_the_links_modes_and_times_of_the_original(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    (first / "folder" / "empty").mkdir(parents=True)
    (first / "folder" / "größe").write_bytes(os.urandom(200_000))
    os.link(first / "folder" / "größe", first / "hard")
    os.symlink("gone", first / "soft")
    os.utime(first / "folder", ns=(5, 5))
    os.chmod(first / "hard", 0o440)
    os.chmod(first / "folder", 0o500)
    state = Scanner(str(first)).scan()
    for _ in range(2):  # the second must first remove a read-only folder
        states.restore(state, str(second))
    copy = Scanner(str(second)).scan()
    assert copy == state
    assert [(e.mode, e.modified) for e in copy] == [(e.mode, e.modified) for e in state]
    assert (second / "hard").samefile(second / "folder" / "größe")
    assert (second / "hard").read_bytes() == (first / "hard").read_bytes()


def file_of(content, path="f", modified=0):
    blocks = tuple(content[i : i + states._BLOCK] for i in range(0, len(content), states._BLOCK))
    return PathEntry(path, stat.S_IFREG, blocks, 1, 0o600, modified)


@settings(derandomize=True, database=None, deadline=None)
@given(st.binary(max_size=20), st.integers(0, 20), st.binary(min_size=1, max_size=20))
def test_a_half_written_file_is_what_a_shorter_write_leaves(old, offset, data):
    offset = min(offset, len(old))

    def after(count):
        return old[:offset] + data[:count] + old[offset + count :]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(states, "_BLOCK", 4)
        torn = states.half_written((file_of(old),), (file_of(after(len(data))),), "f")
        between = {(file_of(after(count)),) for count in range(len(data))} - {(file_of(old),)}
        between.discard((file_of(after(len(data))),))
    assert torn in (between or {None})


def test_a_long_listing_keeps_the_newest():
    lines = report.listing(tuple(file_of(b"", f"directory/{n}", -n) for n in range(30)))
    assert lines.startswith("0  (0 bytes)\n")
    assert lines.endswith("\n23  (0 bytes)\n... and 6 older ones")


def test_a_sample_is_repeatable_and_has_each_place_and_the_end():
    def change(number):
        line = 2 if number == 500 else 1
        cause = FileCall(Writer(0, False), (Frame("job.py", line, "save"),), None)
        return Change(cause, (), (file_of(b"%d" % number),))

    points = list(crash_points.timeline([change(number) for number in range(1000)]))
    chosen = crash_points.sample(points, 10)
    assert len(chosen) == 10
    assert {points[500], points[-1]} < set(chosen)
    assert chosen == crash_points.sample(points, 10) == sorted(chosen, key=points.index)
    assert crash_points.sample(points, 1000) == points


@dataclasses.dataclass
class Progress:
    step: int


def difference(got, wanted, rtol=0, atol=0):
    ranks = [dict(flatten(got))], [dict(flatten(wanted))]
    return first_difference(*ranks, Tolerance(rtol, atol), "{} and {}")


@pytest.mark.parametrize(
    ("got", "wanted", "text"),
    [
        (torch.tensor([1.0, 0.0]), torch.tensor([1.0, -0.0]), "1 of 2 elements, the first at [1]"),
        (torch.eye(2).t()[0], torch.ones(2), "the first at [1]: 0.0 and 1.0"),
        (torch.ones(2).bfloat16(), torch.ones(2), "bfloat16[2] and float32[2]"),
        (torch.eye(2).to_sparse(), torch.ones(2, 2).to_sparse(), "the first at [0, 1]"),
        (torch.tensor(True), torch.tensor(False), "True and False"),
        (torch.tensor([1j]).conj(), torch.tensor([1j]), "1 of 1 elements"),
        (torch.ones(1), 1.0, "float32[1] and 1.0"),
        (0.1 + 0.2, 0.3, "0.30000000000000004 and 0.3"),
        ({"a": [1]}, {"a": [1, 2]}, "result['a'][1] differs on rank 0\n  on rank 0, missing and 2"),
        ({"a": 1, "b": 2}, {"a": 1, "b": None}, "2 and missing"),
        (Progress(1), Progress(2), "result.step differs"),
        (numpy.arange(3)[::-1], numpy.arange(3), "2 of 3 elements"),
        (numpy.array(["a"]), numpy.array(["b"]), "'a' and 'b'"),
        (torch.Generator().manual_seed(1), torch.Generator().manual_seed(2), ".get_state()"),
        (torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), "result.state_dict()['weight']"),
    ],
)
def test_differences(got, wanted, text):
    assert text in difference(got, wanted)
    assert difference(got, got) is None


def test_nan_equals_itself_and_an_empty_tensor_is_compared():
    value = [float("nan"), torch.tensor([1.0, torch.nan]), torch.zeros(0, 3)]
    assert difference(value, value) is None
    assert difference(value, value, rtol=1e-3) is None


def test_a_column_of_one_row_is_compared():
    assert "differs" in difference(torch.ones(1, 4)[:, 0], torch.zeros(1, 4)[:, 0])


def test_an_object_that_cannot_be_compared_says_so():
    assert "its class has no __eq__" in difference(object(), object())


def test_a_tolerance_holds_for_floating_point_only():
    assert difference([1.001, torch.tensor(1.001)], [1.0, torch.tensor(1.0)], rtol=0.01) is None
    assert difference(1e-4, 0.0, atol=1e-3) is None
    assert difference(1.1, 1.0, rtol=0.01)
    assert difference(torch.tensor(1001), torch.tensor(1000), rtol=0.01)
    assert difference(1001, 1000, rtol=0.01)


def test_a_lost_scheduler_is_named_among_many_weights():
    def state(value):
        return {"model": dict.fromkeys(range(100), value), "scheduler": {"last_epoch": value}}

    text = difference(state(1), state(2))
    assert "so does result['scheduler']['last_epoch'] on rank 0" in text
    assert text.endswith("and so do 95 more values")


def test_an_added_rank_is_compared_with_the_last_unless_it_returns_nothing():
    expected, exact = [{"result": 1}], Tolerance(0, 0)
    assert first_difference([{"result": 1}, {}], expected, exact, "{} {}") is None
    assert "on rank 1" in first_difference([{"result": 1}, {"result": 2}], expected, exact, "{} {}")
