"""Sound jobs on plain files pass, and each planted fault is caught and located."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pytest_distgpu import ResumeError, assert_resumes
from pytest_distgpu._resume import trial

STEPS = 3


class Training:
    """Data-parallel momentum SGD, written out so that no rank has to import torch's optimizers."""

    def __init__(self, comms):
        torch.manual_seed(0)
        self.rank = comms.rank
        self.weight = torch.randn(4, requires_grad=True)
        self.samples = torch.randn(32, 4)
        self.momentum = torch.zeros(4)
        self.rate = 0.1
        self.noise = 1 + self.rank  # the state of a generator
        self.position = 16 * self.rank
        self.step = 0

    def advance(self):
        self.noise = self.noise * 48271 % 2147483647
        sample = self.samples[self.position] + self.noise / 2147483647
        (gradient,) = torch.autograd.grad((self.weight @ sample - 1).square(), self.weight)
        dist.all_reduce(gradient)
        self.momentum = 0.9 * self.momentum + gradient
        self.weight.data -= self.rate * self.momentum / 100
        self.rate *= 0.9
        self.position += 1
        self.step += 1

    def state_dict(self):
        names = "momentum", "rate", "noise", "position", "step"
        return {"weight": self.weight.data, **{name: getattr(self, name) for name in names}}

    def load_state_dict(self, state):
        self.weight.data = state.pop("weight")
        vars(self).update(state)


def train(comms, directory, save, load):
    training = Training(comms)
    if state := load(directory, comms.rank):
        training.load_state_dict(state)
    while training.step < STEPS:
        training.advance()
        save(directory, comms.rank, training.state_dict())
    return training


def of_all_ranks(state):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, state)
    return states


def save_one_file(directory, rank, state):
    states = of_all_ranks(state)
    if rank == 0:
        torch.save(states, directory / "new.pt")
        os.replace(directory / "new.pt", directory / "last.pt")  # line: replace


def load_one_file(directory, rank):
    if (directory / "last.pt").exists():
        return torch.load(directory / "last.pt")[rank]


def save_folder(directory, rank, state):
    folder = directory / f"step-{state['step']}"
    folder.mkdir(exist_ok=True)
    torch.save(state, folder / f"{rank}.pt")
    dist.barrier()
    if rank == 0:
        (folder / "DONE").touch()


def load_folder(directory, rank):
    if markers := sorted(directory.glob("step-*/DONE")):
        return torch.load(markers[-1].with_name(f"{rank}.pt"))


def line(name):
    lines = Path(__file__).read_text("utf-8").splitlines()
    (number,) = (n for n, text in enumerate(lines, 1) if text.endswith(f"# line: {name}"))
    return f"test_faults.py:{number}"


@pytest.fixture(autouse=True)
def short_survey(monkeypatch):
    monkeypatch.setattr(trial, "_SURVEY", 2)


def report_of(job, *args, world_size=1, max_states=6):
    with pytest.raises(ResumeError) as caught:
        assert_resumes(job, world_size=world_size, args=args, max_states=max_states, device="cpu")
    shutil.rmtree(caught.value.kept)
    return str(caught.value)


def headline(report):
    return report.partition("\n")[0]


@pytest.mark.parametrize(
    ("save", "load"), [(save_one_file, load_one_file), (save_folder, load_folder)]
)
def test_a_sound_job_passes(save, load):
    counts = assert_resumes(train, world_size=2, args=(save, load), device="cpu", max_states=8)
    assert counts.tried == 8


def test_a_schedule_that_is_not_saved():
    def save(directory, rank, state):
        del state["rate"]
        save_one_file(directory, rank, state)

    report = report_of(train, save, load_one_file)
    assert "after rank 0 renamed 'new.pt' to 'last.pt'" in headline(report)
    assert headline(report).endswith(line("replace"))
    assert "result.state_dict()['weight'] differs on rank 0" in report
    assert "so does result.state_dict()['rate']" in report
    assert "Every resume that uses a checkpoint" in report


@pytest.mark.parametrize("shared", ["noise", "position"])
def test_state_that_is_saved_for_all_ranks_alike(shared):
    def load(directory, rank):
        if state := load_one_file(directory, rank):
            return state | {shared: load_one_file(directory, 0)[shared]}

    report = report_of(train, save_one_file, load, world_size=2)
    assert headline(report).endswith(line("replace"))
    assert f"so does result.state_dict()['{shared}'] on rank 1" in report
    assert "So some state is not saved" in report


def test_state_that_only_some_checkpoints_need():
    def load(directory, rank):
        if state := load_one_file(directory, rank):
            return state | {"position": 16 * rank + state["step"] // 2 * 2}  # the epoch's start

    def job(comms, directory):
        return train(comms, directory, save_one_file, load).weight

    assert "Every resume from this checkpoint differs" in report_of(job, max_states=None)


def test_a_file_that_is_overwritten_in_place():
    def save(directory, rank, state):
        states = of_all_ranks(state)
        if rank == 0:
            torch.save(states, directory / "last.pt")  # line: in place

    report = report_of(train, save, load_one_file)
    assert "after rank 0 created 'last.pt'" in headline(report)
    assert headline(report).endswith(line("in place"))
    assert "The directory held:\n  last.pt  (0 bytes)\n" in report
    assert "EOFError" in report
    assert "So the save is not atomic" in report


def test_a_file_that_is_half_written():
    def save(directory, rank, state):
        save_one_file(directory, rank, state)
        if rank == 0:
            with open(directory / "log", "a", buffering=1) as log:
                log.write(json.dumps({"step": state["step"]}) + "\n")  # line: log

    def load(directory, rank):
        if (directory / "log").exists():
            for record in (directory / "log").read_text().splitlines():
                json.loads(record)
        return load_one_file(directory, rank)

    report = report_of(train, save, load, max_states=None)
    assert "while rank 0 was writing 'log'" in headline(report)
    assert headline(report).endswith(line("log"))
    assert "log  (6 bytes)" in report
    assert "JSONDecodeError" in report


@pytest.mark.parametrize("marking_rank", [0, 1])
def test_a_marker_that_does_not_wait_for_the_other_rank(marking_rank):
    def save(directory, rank, state):
        folder = directory / f"step-{state['step']}"
        folder.mkdir(exist_ok=True)
        torch.save(state, folder / f"{rank}.pt")
        if rank == marking_rank:
            (folder / "DONE").touch()  # line: marker

    report = report_of(train, save, load_folder, world_size=2, max_states=12)
    assert f"after rank {marking_rank} created 'step-1/DONE'" in headline(report)
    assert headline(report).endswith(line("marker"))
    assert f"before rank {1 - marking_rank} created 'step-1/{1 - marking_rank}.pt'" in report
    assert "So the save is not atomic" in report


def test_a_leftover_folder_that_the_next_save_refuses():
    def save(directory, rank, state):
        states = of_all_ranks(state)
        if rank == 0:
            (directory / "new").mkdir()  # line: mkdir
            torch.save(states, directory / "new" / "last.pt")
            os.replace(directory / "new" / "last.pt", directory / "last.pt")
            (directory / "new").rmdir()

    report = report_of(train, save, load_one_file)
    assert "after rank 0 created 'new'" in headline(report)
    assert headline(report).endswith(line("mkdir"))
    assert "FileExistsError" in report
    assert "So the save is not atomic" in report


def test_an_old_checkpoint_that_goes_before_the_new_one_is_whole():
    def save(directory, rank, state):
        dist.barrier()
        if rank == 0:
            (directory / "last.pt").unlink(missing_ok=True)  # line: unlink
        save_one_file(directory, rank, state)

    report = report_of(train, save, load_one_file, max_states=None)
    assert "after rank 0 removed 'last.pt'" in headline(report)
    assert headline(report).endswith(line("unlink"))
    assert "trained from the start" in report


def test_two_files_that_are_each_atomic_but_not_together():
    def save(directory, rank, state):
        if rank == 0:
            (directory / "new").write_text(str(state["step"]))
            os.replace(directory / "new", directory / "step")  # line: step
        save_one_file(directory, rank, state)

    def load(directory, rank):
        if state := load_one_file(directory, rank):
            return state | {"step": int((directory / "step").read_text())}

    report = report_of(train, save, load)
    assert "after rank 0 renamed 'new' to 'step'" in headline(report)
    assert headline(report).endswith(line("step"))
    assert "differs on rank 0" in report
    assert "So the save is not atomic" in report


def test_ranks_that_resume_from_different_steps():
    def save(directory, rank, state):
        torch.save(state, directory / f"{rank}.new")
        os.replace(directory / f"{rank}.new", directory / f"{rank}.pt")  # line: own

    def load(directory, rank):
        if (directory / f"{rank}.pt").exists():
            return torch.load(directory / f"{rank}.pt")

    report = report_of(train, save, load, world_size=2)
    assert "after rank 0 renamed '0.new' to '0.pt'" in headline(report)
    assert headline(report).endswith(line("own"))
    assert "deadlock: rank 1 waits in all_reduce for rank 0" in report


def test_a_pointer_that_does_not_wait_for_a_background_save():
    def job(comms, directory):
        with ThreadPoolExecutor(1) as pool:

            def save(directory, rank, state):
                states = of_all_ranks(state)
                if rank == 0:
                    pool.submit(torch.save, states, directory / f"{state['step']}.pt")
                    os.symlink(f"{state['step']}.pt", directory / "new")
                    os.replace(directory / "new", directory / "last.pt")

            def load(directory, rank):
                if rank == 0:
                    (directory / "new").unlink(missing_ok=True)
                if (directory / "last.pt").is_symlink():
                    return torch.load(directory / "last.pt")[rank]

            return train(comms, directory, save, load)

    report = report_of(job, max_states=None)
    assert "after rank 0 renamed 'new' to 'last.pt'" in headline(report)
    assert "  last.pt -> " in report
    # The file is missing or partly written there, as the GIL went in the first recorded run.
    assert 'return torch.load(directory / "last.pt")[rank]' in report


def test_a_job_that_cannot_train_after_a_load_is_not_called_a_race():
    def load(directory, rank):
        if state := load_one_file(directory, rank):
            return state | {"position": str(state["position"])}

    report = report_of(lambda *args: train(*args, save_one_file, load).weight)
    assert "Only resumes from the last checkpoint pass" in report


def test_a_load_that_always_fails():
    def load(directory, rank):
        if load_one_file(directory, rank):
            raise KeyError("scheduler")

    report = report_of(train, save_one_file, load)
    assert "KeyError: 'scheduler'" in report
    assert "Every resume that uses a checkpoint fails" in report


def test_something_random_that_is_neither_seeded_nor_saved():
    def job(comms, directory):
        shift = torch.rand(())
        return train(comms, directory, save_one_file, load_one_file).weight + shift

    assert "neither seeds nor saves" in report_of(job, max_states=2)
