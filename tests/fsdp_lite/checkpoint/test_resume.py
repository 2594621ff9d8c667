"""Training goes on from a checkpoint as if it had never stopped."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fsdp_lite import (
    FSDP,
    MixedPrecision,
    ShardingStrategy,
    full_state_dict,
    load_checkpoint,
    save_checkpoint,
)
from pytest_distgpu import record_collectives, run

pytestmark = pytest.mark.cpu_suffices


@pytest.mark.parametrize(
    "stages",
    [
        [(2, "nested"), (3, "fsdp"), (1, "nested")],
        [(3, "grad_op"), (2, "ddp"), (4, "nested")],
        [(0, "plain"), (2, "no_shard"), (3, "nested"), (0, "plain")],
    ],
    ids=lambda stages: "-".join(f"{wrapping}{size or ''}" for size, wrapping in stages),
)
def test_resuming_at_other_world_sizes_and_wrappings(kit, tmp_path, stages):
    def stage(comms, number, wrapping):
        job = kit.Job(wrapping, seed=number)
        if number:
            load_checkpoint(tmp_path, job.model, job.optimizer)
        job.train(range(2 * number, 2 * number + 2))
        save_checkpoint(tmp_path, job.model, job.optimizer)
        return job.weights()

    for number, (size, wrapping) in enumerate(stages):
        if size:
            weights = run(stage, world_size=size, args=(number, wrapping))[-1]
        else:
            weights = stage(None, number, wrapping)
        torch.testing.assert_close(weights, kit.Job("plain").train(range(2 * number + 2)).weights())


OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "amsgrad": functools.partial(torch.optim.Adam, amsgrad=True, foreach=True),
    "sgd": torch.optim.SGD,
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "nadam": torch.optim.NAdam,
    "adagrad": torch.optim.Adagrad,
    "asgd": torch.optim.ASGD,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resuming_at_the_same_size_is_exact(with_comms, kit, tmp_path, name):
    job = kit.Job(optimizer=OPTIMIZERS[name]).train(range(2))
    save_checkpoint(tmp_path, job.model, job.optimizer)
    resumed = kit.Job(optimizer=OPTIMIZERS[name], seed=1).train([9])
    load_checkpoint(tmp_path, resumed.model, resumed.optimizer)
    kit.assert_identical(resumed.train([2, 3]).weights(), job.train([2, 3]).weights())


@pytest.mark.world_size(4)
def test_hybrid_shards_are_written_once(with_comms, kit, tmp_path):
    def hybrid(model):
        shard, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        replicate, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        return FSDP(model, (shard, replicate), sharding_strategy=ShardingStrategy.HYBRID_SHARD)

    job = kit.Job(hybrid).train(range(2))
    save_checkpoint(tmp_path, job.model, job.optimizer)
    places = dcp.FileSystemReader(tmp_path).read_metadata().storage_data
    files = {place.relative_path for at, place in places.items() if "generators" not in at.fqn}
    assert {Path(file).name for file in files} == {"__0_0.distcp", "__1_0.distcp"}
    for wrapping in (hybrid, "nested"):
        resumed = kit.Job(wrapping, seed=1)
        load_checkpoint(tmp_path, resumed.model, resumed.optimizer)
        expected = kit.Job("plain").train(range(3)).weights()
        torch.testing.assert_close(resumed.train([2]).weights(), expected)


def test_a_checkpoint_from_before_the_first_step_resets_the_optimizer(with_comms, kit, tmp_path):
    job = kit.Job()
    start = job.snapshot()
    save_checkpoint(tmp_path, job.model, job.optimizer)
    load_checkpoint(tmp_path, job.train([0]).model, job.optimizer)
    kit.assert_identical(job.snapshot(), start)


def test_the_model_loads_alone_also_after_an_evaluation(with_comms, kit, tmp_path):
    job, other = kit.Job().train([0]), kit.Job("grad_op", seed=1)
    save_checkpoint(tmp_path, job.model, job.optimizer)
    tokens = torch.tensor([[1, 2, 3]], device=with_comms.device)
    other.model(tokens)  # leaves the old weights gathered
    load_checkpoint(tmp_path, other.model)
    kit.assert_identical(other.model(tokens), job.model(tokens))


def test_no_rank_gathers_or_writes_more_than_its_shards(with_comms, tmp_path):
    model = FSDP(nn.Linear(512, 512, bias=False, device=with_comms.device))
    whole = 512 * 512 * 4
    with record_collectives() as records:
        save_checkpoint(tmp_path, model)
        load_checkpoint(tmp_path, model)
    assert sum(record.nbytes for record in records) < whole / 100
    sizes = [file.stat().st_size for file in tmp_path.glob("*/*.distcp")]
    assert sizes == pytest.approx([whole / 2] * 2, rel=0.02)


class Odd(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.norm = nn.BatchNorm1d(3)
        self.norm.num_batches_tracked += seed
        self.add_module("größe", FSDP(nn.Linear(3, 3, dtype=torch.bfloat16)))
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.register_buffer("mask", torch.rand(9) > 0.5)
        self.register_buffer("graph", torch.rand(2, 2).to_sparse())
        self.again = self.norm
        self.epoch = seed

    def get_extra_state(self):
        return {"epoch": self.epoch}

    def set_extra_state(self, state):
        self.epoch = state["epoch"]


@pytest.mark.world_size(2, device="cpu")
def test_every_kind_of_model_state_comes_back(with_comms, kit, tmp_path):
    saved, loaded = Odd(1), Odd(2)
    save_checkpoint(str(tmp_path / "new" / "épreuve 1"), saved)
    load_checkpoint(str(tmp_path / "new" / "épreuve 1"), loaded)
    assert loaded.epoch == 1
    kit.assert_identical(full_state_dict(loaded), full_state_dict(saved))


def test_groups_come_back_by_name_and_keep_their_implementation(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.25), betas=(0.5, 0.75))
    optimizer.param_groups[0].update(label="all", initial_lr=np.float64(0.5))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    save_checkpoint(tmp_path, model, optimizer)

    other = torch.optim.Adam([model.bias, model.weight], fused=True)
    load_checkpoint(tmp_path, model, other)
    options = [other.param_groups[0][k] for k in ("lr", "betas", "label", "initial_lr", "fused")]
    assert options == [0.25, (0.5, 0.75), "all", 0.5, True]
    torch.testing.assert_close(other.state[model.bias], optimizer.state[model.bias])


def test_state_of_any_shape_loads_under_another_wrapping(with_comms, kit, tmp_path):
    factored = {"optimizer": torch.optim.Adafactor}
    for saver, loader in [(("ddp",), ()), ((), ("ddp",))]:
        job = kit.Job(*saver, **factored).train([0])
        save_checkpoint(tmp_path, job.model, job.optimizer)
        resumed = kit.Job(*loader, **factored, seed=1)
        load_checkpoint(tmp_path, resumed.model, resumed.optimizer)
        torch.testing.assert_close(resumed.train([1]).weights(), job.train([1]).weights())


@pytest.mark.world_size(3)
def test_only_the_ranks_of_the_models_group_take_part(with_comms, kit, tmp_path):
    group = dist.new_group([1, 2])
    saved = kit.Job("plain")
    if with_comms.rank:
        save_checkpoint(tmp_path, kit.Job(lambda model: FSDP(model, group)).model)
    dist.barrier()
    job = kit.Job(seed=1)
    load_checkpoint(tmp_path, job.model)
    kit.assert_identical(job.weights(), saved.weights())


def test_torchs_wrappers_leave_no_trace_in_the_keys(with_comms, kit, tmp_path):
    def wrap(model):
        model.conv = checkpoint_wrapper(model.conv)
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    job = kit.Job(wrap).train([0])
    save_checkpoint(tmp_path, job.model, job.optimizer)
    resumed = kit.Job(seed=1)
    load_checkpoint(tmp_path, resumed.model, resumed.optimizer)
    expected = kit.Job("plain").train([0, 1]).weights()
    torch.testing.assert_close(resumed.train([1]).weights(), expected)


def test_loading_into_a_model_from_the_meta_device_in_mixed_precision(with_comms, kit, tmp_path):
    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3))

    torch.manual_seed(0)
    saved = build()
    save_checkpoint(tmp_path, saved)
    with torch.device("meta"):
        empty = build()
    precision = MixedPrecision(param_dtype=torch.bfloat16)
    model = FSDP(empty, device_id=with_comms.device, mixed_precision=precision)
    load_checkpoint(tmp_path, model)
    kit.assert_identical(full_state_dict(model), saved.state_dict(), check_device=False)
