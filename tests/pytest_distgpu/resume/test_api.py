"""Refusals, arguments, samples, what is kept, and what the user sees."""

import contextlib
import os
import random
import re
import sys
import textwrap
import time
from pathlib import Path

import pexpect
import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import RankFailure, ResumeError, assert_resumes
from pytest_distgpu._resume import api, progress, resumes, trial


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Where the check makes its folder: a path too long for a socket, and not in ASCII."""
    path = tmp_path / ("fünf " * 24)
    path.mkdir()
    mkdtemp = api.tempfile.mkdtemp
    private = type(sys)("tempfile")
    private.mkdtemp = lambda prefix: mkdtemp(prefix=prefix, dir=path)
    monkeypatch.setattr(api, "tempfile", private)
    monkeypatch.setattr(trial, "_SURVEY", 2)
    return path


def count(comms, directory, load=True, target="new"):
    """A job without autograd, whose state is one number."""
    total = 10
    if load and (directory / "total").exists():
        total = int((directory / "total").read_text())
    print("from", total)
    while total < 13:
        total += 1
        (directory / target).write_text(str(total))
        os.replace(directory / target, directory / "total")
    return total


def check(job, **keywords):
    return assert_resumes(job, **{"world_size": 1, "device": "cpu", **keywords})


def test_a_pass_prints_one_run_and_leaves_nothing(temporary, capsys):
    counts = check(count)
    # Each save has an empty, a half-written, a whole and a renamed file.
    assert (counts.found, counts.tried) == (12, 12)
    assert capsys.readouterr().out == "[rank 0] from 10\n"
    assert list(temporary.iterdir()) == []


def test_a_failure_keeps_its_state_for_a_replay():
    def in_place(comms, directory):
        return count(comms, directory, target="total")

    def careful(comms, directory):
        saved = directory / "total"
        return count(comms, directory, load=saved.exists() and len(saved.read_text()) == 2)

    with pytest.raises(ResumeError) as caught:
        check(in_place)
    kept = caught.value.kept
    assert f"add replay={kept!r} to this call" in str(caught.value)
    (state,) = re.findall(r"The state is kept in (.*)\.", str(caught.value))
    with pytest.raises(ResumeError, match=r"(?s)kept state.*total  \(0 bytes\).*ValueError"):
        check(in_place, replay=kept)
    check(careful, replay=Path(kept))
    assert {file.name: file.read_text() for file in Path(state).iterdir()} == {"total": ""}


def test_slow_failures_cut_the_search_short(monkeypatch):
    def hang(comms, directory):
        if (directory / "lock").exists():
            raise TimeoutError
        (directory / "lock").touch()
        return count(comms, directory)

    monkeypatch.setattr(resumes, "_SECONDS_AFTER_A_FAILURE", 0)
    with pytest.raises(ResumeError, match=r"1 of the 1 crash states.*\n.*took too long"):
        check(hang)


def saves_elsewhere(comms, directory, elsewhere):
    (directory / "empty").touch()
    (elsewhere / "total").write_text("13")
    return 13


def never_loads(comms, directory, _):
    return count(comms, directory, load=False)


def hides_a_failing_load(comms, directory, _):
    weight = torch.ones(2, requires_grad=True)
    try:
        start = torch.load(directory / "last.pt")["iteration"]
    except Exception:
        start = 0
    for step in range(start, 2):
        weight.square().sum().backward()
        torch.save({"step": step + 1}, directory / "last.pt")
    return weight.grad


def forgets_momentum(comms, directory, _, save_every=2):
    weight, momentum, start = torch.ones(2), torch.zeros(2), 0
    if (directory / "last.pt").exists():
        start, weight = torch.load(directory / "last.pt")
    for step in range(start + 1, 3):
        momentum += torch.autograd.grad(weight.requires_grad_().square().sum(), weight)[0]
        weight = weight.detach() - momentum / 8
        if step % save_every == 0:
            torch.save((step, weight), directory / "new.pt")
            os.replace(directory / "new.pt", directory / "last.pt")
    return weight


def is_not_repeatable(comms, directory, _):
    return {"total": count(comms, directory), "id": random.SystemRandom().random()}


def returns_nothing(comms, directory, _):
    return {"state": [], "total": count(comms, directory) and None}


def diverges(comms, directory, _):
    return {"total": count(comms, directory), "weight": torch.full((2,), torch.nan)}


REFUSED = {
    saves_elsewhere: "train saves nothing in its directory",
    never_loads: "train never reads what it saved",
    hides_a_failing_load: "train reads what it saved, but each of 3 restarts did as much",
    forgets_momentum: "train has a checkpoint only once its training is over",
    is_not_repeatable: r"two unbroken runs differ.*result\['id'\] differs on rank 0",
    returns_nothing: "train returns nothing to compare",
    diverges: r"result\['weight'\] is all NaN on rank 0",
}


@pytest.mark.parametrize("job", REFUSED)
def test_a_pass_that_would_prove_nothing_is_refused(job, temporary, tmp_path):
    with pytest.raises(ValueError, match=REFUSED[job]):
        check(job, args=(tmp_path,), max_states=3)
    assert list(temporary.iterdir()) == []


def test_the_smallest_sample_has_a_restart_that_trains():
    with pytest.raises(ResumeError, match="some state is not saved"):
        check(forgets_momentum, args=(None, 1), max_states=1)


def test_a_job_may_delete_its_checkpoints_when_it_has_finished():
    def tidy(comms, directory):
        total = count(comms, directory)
        (directory / "total").unlink()
        return total

    assert check(tidy, max_states=5).found == 13


def test_a_race_in_an_unbroken_run_is_reported_with_the_slow_rank(tmp_path):
    def race(comms, directory):
        if comms.rank == 0:
            (directory / "folder").mkdir()
        elif not (tmp_path / "ran").exists():  # lets the first run, which is not watched, pass
            while not (directory / "folder").exists():
                time.sleep(0.01)
            (tmp_path / "ran").touch()
        (directory / "folder" / str(comms.rank)).write_text("saved")
        return 1

    with pytest.raises(RankFailure, match=r"(?s)FileNotFoundError.*rank 0 was slow to change"):
        check(race, world_size=2)


def add_up(comms, directory, per_rank=False):
    """Each step adds the numbers 0 to 5, which the ranks share out."""
    total, step = torch.zeros(1), 0
    if (directory / "total").exists():
        total, step = torch.load(directory / "total")
        total *= comms.world_size / 2 if per_rank else 1
    while step < 2:
        share = torch.arange(6.0)[comms.rank :: comms.world_size].sum() / 7
        dist.all_reduce(share)
        total, step = total + share, step + 1
        if comms.rank == 0:
            torch.save((total, step), directory / "new")
            os.replace(directory / "new", directory / "total")
    return total


@pytest.mark.parametrize("size", [1, 3])
def test_a_resume_on_another_size(size):
    check(add_up, world_size=2, resume_size=size, rtol=1e-6, max_states=2)


def test_a_load_that_is_right_only_on_the_same_size():
    with pytest.raises(ResumeError, match="result differs on rank 0\n"):
        check(add_up, args=(True,), world_size=2, resume_size=1, rtol=1e-6, max_states=2)


def test_a_difference_in_the_last_digits_names_a_tolerance():
    def job(comms, directory):
        return 1 + 1e-9 * (directory / "total").exists() + count(comms, directory)

    with pytest.raises(ResumeError, match="All values agree within rtol=1e-05, atol=1e-07"):
        check(job, max_states=1)


def test_a_job_that_depends_on_the_size_is_refused():
    with pytest.raises(ValueError, match=r"(?s)worlds of 2 and of 1 differ.*the global batch"):
        check(lambda c, d: add_up(c, d) * c.world_size, world_size=2, resume_size=1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"world_size": 0}, "world_size is 0"),
        ({"resume_size": "2"}, "resume_size is '2'"),
        ({"rtol": -1}, "rtol is -1"),
        ({"atol": float("inf")}, "atol is inf"),
        ({"max_states": 0}, "max_states is 0"),
        ({"args": "x"}, "args is a str"),
        ({"expect_crash": [0]}, "drop expect_crash"),
        ({"replay": "nowhere"}, "replay is 'nowhere', where no crash state is kept"),
        ({"timeout": 0}, "timeout is 0"),
    ],
)
def test_bad_arguments(keywords, message, temporary):
    with pytest.raises(ValueError, match=message):
        check(count, **keywords)
    assert list(temporary.iterdir()) == []


def test_progress_is_shown_and_a_sample_is_stated(monkeypatch):
    shown, summary = [], []
    monkeypatch.setattr(progress, "progress_line", lambda: contextlib.nullcontext(shown.append))
    monkeypatch.setattr(api.settings, "summary_lines", summary)
    check(count, max_states=2)
    assert shown[-2:] == ["crash state 1 of 2", "crash state 2 of 2"]
    assert any("tried a sample of 2 of 12 crash states" in line for line in summary)


def test_progress_reaches_the_terminal_past_a_capture_and_is_erased():
    source = """
        import os
        from pytest_distgpu._resume.progress import progress_line

        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        with progress_line() as show:
            show("1 of 2")
    """
    env = {"TERM": "xterm"}
    # The shell keeps the terminal open, as pytest's saved descriptors do.
    command = ["-c", '"$0" -c "$1"; exit', sys.executable, textwrap.dedent(source)]
    with pexpect.spawn("/bin/sh", command, env=env, timeout=120) as child:
        output = child.read()
    assert b"assert_resumes: 1 of 2" in output
    assert output.endswith(b"\x1b8\x1b[K")
