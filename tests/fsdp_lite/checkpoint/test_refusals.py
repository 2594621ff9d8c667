"""What does not fit is refused on every rank, with nothing changed."""

import json
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as TorchFSDP

from fsdp_lite import FSDP, load_checkpoint, save_checkpoint

pytestmark = pytest.mark.cpu_suffices


@pytest.fixture
def saved(with_comms, kit, tmp_path):
    job = kit.Job().train([0])
    save_checkpoint(tmp_path / "saved", job.model, job.optimizer)
    return tmp_path / "saved"


@pytest.fixture
def refused(kit):
    def check(path, job, match, kind=ValueError, **options):
        before = job.snapshot()
        with pytest.raises(kind, match=match):
            load_checkpoint(path, job.model, job.optimizer, **options)
        kit.assert_identical(job.snapshot(), before)

    return check


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


def flip_a_bit_of_a_tensor(file):
    raw = bytearray(file.read_bytes())
    raw[raw.index(b"/data/0") + 70] ^= 1
    file.write_bytes(raw)


def from_the_future(file):
    file.write_text(json.dumps({"format_version": 3, "something": "new"}))


def rename_a_key(file):
    file.write_bytes(file.read_bytes().replace(b"model.gain", b"model.pain"))


DAMAGE = [
    ("*/__1_0.distcp", halve, "__1_0.distcp is truncated"),
    ("*/__0_0.distcp", os.remove, "__0_0.distcp is missing"),
    ("*/__1_0.distcp", flip_a_bit_of_a_tensor, r"fails its checksum.*\(on rank 1\)"),
    ("*/manifest.json", halve, "manifest.json is missing or unreadable"),
    ("*/manifest.json", os.remove, "manifest.json is missing or unreadable"),
    ("*/manifest.json", from_the_future, "format version 3.*Upgrade"),
    ("*.index", halve, "index cannot be read"),
    ("*.index", lambda file: file.write_bytes(b""), "index cannot be read"),
    ("*.index", rename_a_key, "index fails its checksum"),
    ("*.index", lambda file: file.write_bytes(pickle.dumps(print)), "refers to builtins.print"),
]


def test_damage(with_comms, kit, saved, refused, tmp_path):
    job = kit.Job(seed=1).train([5])
    for number, (pattern, damage, message) in enumerate(DAMAGE):
        copy = tmp_path / str(number)
        if with_comms.rank == 0:
            damage(next(shutil.copytree(saved, copy).glob(pattern)))
        dist.barrier()
        refused(copy, job, message, missing_ok=True)
        if damage is not flip_a_bit_of_a_tensor:  # which a save would have to read all data to see
            files = set(copy.glob("*/*"))
            for _ in range(2):
                save_checkpoint(copy, job.model)
            assert files < set(copy.glob("*/*"))
            assert sum(child.is_dir() for child in copy.iterdir()) == 2


def test_no_checkpoint(with_comms, kit, saved, refused, tmp_path):
    job = kit.Job()
    refused(tmp_path / "absent", job, "does not exist.*missing_ok=True", FileNotFoundError)
    refused(tmp_path, job, "has no fsdp-lite.index", FileNotFoundError)
    refused(saved / ".metadata", job, "it is a file", FileNotFoundError, missing_ok=True)
    refused(next(saved.glob("fsdp-lite-*")), job, "it has __0_0.distcp, but", missing_ok=True)
    partly = tmp_path if with_comms.rank else saved
    refused(partly, job, "on rank 1", FileNotFoundError)
    refused(partly, job, "did not both find a checkpoint", missing_ok=True)
    assert load_checkpoint(tmp_path / "absent", job.model, missing_ok=True) is False
    assert load_checkpoint(tmp_path, job.model, missing_ok=True) is False
    assert load_checkpoint(saved, job.model, missing_ok=True) is True


def test_another_model(with_comms, kit, saved, refused):
    def changed(change):
        return kit.Job(lambda model: (change(model), FSDP(model))[1])

    extra = nn.Linear(1, 1, device=with_comms.device)
    refused(saved, kit.Job(width=6), r"'embed.weight' has shape \[7, 5\] in the checkpoint")
    refused(saved, changed(lambda m: m.add_module("new", extra)), "'new.bias' is only in the model")
    refused(saved, changed(lambda m: delattr(m, "unused")), "'unused' is only in the checkpoint")
    refused(saved, changed(lambda m: delattr(m, "order")), "'order' is only in the checkpoint")
    refused(saved, changed(nn.Module.double), "float32 in the checkpoint and float64")


def test_weights_that_differ_do_not_load_into_tied_ones(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    save_checkpoint(tmp_path, model)
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match=r"'1\.weight' is tied to '0\.weight'"):
        load_checkpoint(tmp_path, model)


def test_another_optimizer(with_comms, kit, saved, refused, tmp_path):
    refused(saved, kit.Job(optimizer=torch.optim.Adam), "state of AdamW, not Adam")
    job = kit.Job(seed=1)
    first, second = (group["params"] for group in job.optimizer.param_groups)
    second.append(first.pop())
    refused(saved, job, "is in group 0 only in the checkpoint")
    job.optimizer = torch.optim.AdamW(job.model.parameters())
    refused(saved, job, r"2 parameter group\(s\), not 1")
    save_checkpoint(tmp_path / "bare", job.model)
    refused(tmp_path / "bare", job, "saved without an optimizer")
    job.optimizer = kit.Job().optimizer
    refused(saved, job, "that the model does not")


def test_ranks_that_disagree(with_comms, kit, saved, refused, tmp_path):
    job, rank = kit.Job().train([0]), with_comms.rank
    with pytest.raises(FileNotFoundError, match="same path on every rank"):
        save_checkpoint(tmp_path / str(rank), job.model)
    with pytest.raises(ValueError, match="AdamW on rank 0 and absent on rank 1"):
        save_checkpoint(saved, job.model, None if rank else job.optimizer)
    with pytest.raises(ValueError, match="Only some ranks passed an optimizer"):
        load_checkpoint(saved, job.model, None if rank else job.optimizer)
    save_checkpoint(tmp_path / "other", job.model, job.optimizer)
    refused(tmp_path / "other" if rank else saved, job, "found different checkpoints")

    model = FSDP(nn.Linear(4, 4, bias=False, device=with_comms.device))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4, device=with_comms.device)).sum().backward()
    if rank:
        optimizer.step()
    with pytest.raises(ValueError, match="do not make up the whole tensor"):
        save_checkpoint(saved, model, optimizer)
    optimizer.step()
    with pytest.raises(ValueError, match=r"step is 1\.0 on rank 0 and 2\.0 on rank 1"):
        save_checkpoint(saved, model, optimizer)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_that_torch_wrote_is_neither_loaded_nor_replaced(tmp_path):
    model = nn.Linear(2, 2)
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path)
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="not written by save_checkpoint"):
        load_checkpoint(tmp_path, model)
    with pytest.raises(FileExistsError, match="did not write"):
        save_checkpoint(tmp_path, model)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files


def test_models_that_torch_sharded(with_comms, tmp_path):
    for use_orig_params in (False, True):
        options = {"device_id": with_comms.device, "use_orig_params": use_orig_params}
        with pytest.raises(TypeError, match="sharded by torch"):
            save_checkpoint(tmp_path, TorchFSDP(nn.Linear(2, 2), **options))


@pytest.mark.parametrize("function", [save_checkpoint, load_checkpoint])
def test_bad_arguments(tmp_path, function):
    model = nn.Linear(2, 2)
    save_checkpoint(tmp_path, model)
    for arguments, kind, message in [
        ((model, tmp_path), TypeError, r"\(path, model, optimizer\)"),
        ((tmp_path, model.state_dict()), TypeError, "the module itself"),
        ((tmp_path, model, {}), TypeError, "must be a torch optimizer"),
        (("", model), ValueError, "must name a directory"),
        (("memory://checkpoint", model), ValueError, "mounted file system"),
        ((tmp_path, nn.Linear(2, 2, device="meta")), ValueError, "'weight' has no values"),
        ((tmp_path, nn.LazyLinear(2)), ValueError, "'weight' has no values"),
    ]:
        with pytest.raises(kind, match=message):
            function(*arguments)
    with pytest.raises(TypeError, match="must map names to objects"):
        function(tmp_path, model, extra=[model])
    with pytest.raises(TypeError, match=r"extra\['step'\] must have state_dict.*int has not"):
        function(tmp_path, model, extra={"step": 3})


def test_a_value_that_would_not_load_is_not_saved(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "schedule": print}])
    with pytest.raises(TypeError, match=r"optimizer\.param_groups\.0\.schedule"):
        save_checkpoint(tmp_path, model, optimizer)
    assert not list(tmp_path.iterdir())


def test_inside_summon_full_params(with_comms, kit, saved):
    model = kit.Job().model
    with FSDP.summon_full_params(model), pytest.raises(RuntimeError, match="outside summon"):
        load_checkpoint(saved, model)
