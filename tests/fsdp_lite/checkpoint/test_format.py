"""The format: torch's own tools read it, and so does every later release."""

import math
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING, Metadata
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from fsdp_lite import FSDP, full_state_dict, load_checkpoint, save_checkpoint
from fsdp_lite._boxes import chunks
from fsdp_lite._checkpoint import index

# Never write these again: when the format changes, add a directory beside them.
# Saved by `known_job` on 2 ranks under FSDP, after `known_step`.
VERSION_1 = Path(__file__).with_name("version_1")
# Saved by `save_version_2` on 2 ranks.
VERSION_2 = Path(__file__).with_name("version_2")


def known_job(wrap):
    model = nn.Sequential(nn.Embedding(3, 5), nn.Linear(5, 3))
    model[0].weight = model[1].weight = nn.Parameter(torch.arange(15.0).view(3, 5))
    model[1].bias = nn.Parameter(torch.arange(3.0))
    model.register_buffer("seen", torch.tensor(7))
    model = wrap(model)
    return model, torch.optim.Adam(model.parameters(), lr=0.25, betas=(0.5, 0.75), eps=0.5)


def known_step(model, optimizer):
    model(torch.arange(3)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def with_a_note(model, note):
    """The model keeps `model.note` through a pair of hooks."""
    model.note = note
    model._register_state_dict_hook(lambda _, state, *rest: state.update(note=model.note))
    model._register_load_state_dict_pre_hook(
        lambda state, *rest: setattr(model, "note", state.pop("note"))
    )
    return FSDP(model)


def save_version_2(comms, path):
    model, optimizer = known_job(lambda model: with_a_note(model, "saved"))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=9)
    known_step(model, optimizer)
    scheduler.step()
    model.seen.add_(comms.rank)
    torch.manual_seed(comms.rank)
    random.seed(comms.rank)
    np.random.seed(comms.rank)
    save_checkpoint(path, model, optimizer, extra={"scheduler": scheduler})


@pytest.mark.world_size(2, 3, device="cpu")
def test_version_2_still_loads(with_comms):
    expected = known_job(lambda model: model)
    known_step(*expected)
    model, _ = known_job(lambda model: with_a_note(model, "fresh"))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1)
    load_checkpoint(VERSION_2, model, optimizer, extra={"scheduler": scheduler})
    assert (model.note, scheduler.step_size, scheduler.last_epoch) == ("saved", 9, 1)
    if with_comms.world_size == 2:
        seed = with_comms.rank
        assert model.seen == 7 + with_comms.rank
        assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(seed))
        assert random.random() == random.Random(seed).random()
        assert np.random.rand() == np.random.RandomState(seed).rand()
    else:
        assert model.seen == 7
    known_step(*expected)
    known_step(model, optimizer)
    torch.testing.assert_close(full_state_dict(model)["1.weight"], expected[0][1].weight)


@pytest.mark.world_size(2, device="cpu")
def test_version_1_leaves_alone_what_it_did_not_save(with_comms):
    model, optimizer = known_job(lambda model: with_a_note(model, "fresh"))
    generator = torch.get_rng_state()
    load_checkpoint(VERSION_1, model, optimizer)
    assert model.note == "fresh"
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.world_size(1, 3, device="cpu")
def test_version_1_still_loads(with_comms):
    expected = known_job(lambda model: model)
    known_step(*expected)
    model, _ = known_job(FSDP)
    model.module.seen.zero_()
    optimizer = torch.optim.Adam(model.parameters())
    load_checkpoint(VERSION_1, model, optimizer)
    known_step(*expected)
    known_step(model, optimizer)
    torch.testing.assert_close(full_state_dict(model), expected[0].state_dict())


@pytest.mark.world_size(2, device="cpu")
def test_a_new_checkpoint_is_laid_out_as_version_2_and_holds_no_path(with_comms, tmp_path):
    save_version_2(with_comms, tmp_path)

    def layout(path):
        entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        return {k: getattr(v, "size", None) for k, v in entries.items() if "groups" not in k}

    assert layout(tmp_path) == layout(VERSION_2)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        assert tmp_path.name.encode() not in file.read_bytes()


@pytest.mark.world_size(3)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_converts_it_to_a_plain_state_dict(with_comms, kit, tmp_path):
    job, plain = kit.Job().train([0]), kit.Job("plain").train([0])
    save_checkpoint(tmp_path, job.model, job.optimizer)
    file = tmp_path / f"{with_comms.rank}.pt"
    dcp_to_torch_save(tmp_path, file)
    state = torch.load(file, weights_only=True)
    assert state.keys() == {"model", "optimizer", "ranks"}
    assert state["ranks"]["2"].keys() == {"generators"}
    torch.testing.assert_close(state["model"], plain.weights())
    named = plain.model.named_parameters()
    moments = {name: plain.optimizer.state[p] for name, p in named if p in plain.optimizer.state}
    torch.testing.assert_close(state["optimizer"]["state"], moments, check_device=False)
    biases = state["optimizer"]["param_groups"][1]
    assert biases["params"] == ["conv.bias", "module.bias", "head.bias"]
    assert biases["lr"] == 0.008


@pytest.mark.world_size(2, device="cpu")
def test_torch_resumes_it_under_fully_shard(with_comms, tmp_path):
    ours = known_job(FSDP)
    known_step(*ours)
    save_checkpoint(tmp_path, *ours)

    mesh = init_device_mesh("cpu", (with_comms.world_size,))
    model, optimizer = known_job(lambda model: fully_shard(model, mesh=mesh))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    known_step(*ours)
    known_step(model, optimizer)
    torch.testing.assert_close(model[1].weight.full_tensor(), full_state_dict(ours[0])["1.weight"])


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(shape=st.lists(st.integers(0, 4), max_size=4).map(tuple), data=st.data())
def test_the_chunks_of_a_run_are_few_and_are_exactly_that_run(shape, data):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    numbers = torch.arange(math.prod(shape)).view(shape)
    boxes = [
        numbers[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))]
        for box in chunks(shape, start, stop)
    ]
    assert [n for box in boxes for n in box.flatten().tolist()] == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


def test_an_index_may_name_an_enums_member_by_getattr_and_nothing_else():
    class Attribute:
        def __init__(self, *arguments):
            self.arguments = arguments

        def __reduce__(self):
            return getattr, self.arguments

    def parsed(*arguments):
        return index.parse(pickle.dumps(Metadata({"key": Attribute(*arguments)})))[0]

    member = _MEM_FORMAT_ENCODING.TORCH_CHANNELS_LAST
    assert parsed(type(member), member.name).state_dict_metadata == {"key": member}
    for kind in (type(member), Metadata):
        with pytest.raises(pickle.UnpicklingError, match="the attribute __init__"):
            parsed(kind, "__init__")
