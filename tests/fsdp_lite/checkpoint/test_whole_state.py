"""The state beside the weights: `extra=`, the random generators, and what hooks keep."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fsdp_lite import DDP, FSDP, full_state_dict, load_checkpoint, save_checkpoint
from pytest_distgpu import record_collectives, run


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def draw(device):
    return random.random(), np.random.randn(), torch.rand(()).item(), torch.rand((), device=device)


def test_extra_objects_and_generators_come_back(with_comms, kit, tmp_path):
    device = with_comms.device

    def build(seed):
        job = kit.Job(seed=seed)
        random.seed(seed + with_comms.rank)
        np.random.seed(seed + with_comms.rank)
        torch.manual_seed(seed + with_comms.rank)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0 + seed)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(job.optimizer, [1 + seed])
        loader = Holder(torch.tensor(seed + with_comms.rank, device=device))
        average = FSDP(nn.Linear(3, 3, device=device))
        return job, {"scaler": scaler, "scheduler": scheduler, "loader": loader, "ema": average}

    job, extra = build(0)
    draw(device)  # leaves numpy with a second normal number in store
    save_checkpoint(tmp_path, job.model, job.optimizer, extra=extra)
    unbroken = draw(device)

    job, loaded = build(5)
    load_checkpoint(tmp_path, job.model, extra=loaded)
    assert not any(one == other for one, other in zip(draw(device), unbroken, strict=True))
    load_checkpoint(tmp_path, job.model, job.optimizer)
    assert draw(device) == unbroken
    assert loaded["scaler"].get_scale() == 2
    assert list(loaded["scheduler"].milestones) == [1]
    kit.assert_identical(loaded["loader"].value, extra["loader"].value)
    kit.assert_identical(loaded["ema"].state_dict(), extra["ema"].state_dict())


def test_generators_stay_at_another_size(tmp_path):
    def save(comms):
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        save_checkpoint(tmp_path, model, torch.optim.SGD(model.parameters()))

    run(save, world_size=2, device="cpu")
    model = nn.Linear(3, 2)
    model.weight = nn.Parameter(torch.rand(2, 2))
    before = torch.get_rng_state()
    load_checkpoint(tmp_path, model, torch.optim.SGD(model.parameters()))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_second_optimizer_resumes_as_an_extra_object(with_comms, kit, tmp_path):
    job, resumed = kit.Job().train([0]), kit.Job(seed=1)
    save_checkpoint(tmp_path, job.model, extra={"second": job.optimizer})
    load_checkpoint(tmp_path, resumed.model, extra={"second": resumed.optimizer})
    kit.assert_identical(resumed.train([1]).weights(), job.train([1]).weights())


def test_an_extra_object_that_is_missing_or_refuses_changes_nothing(with_comms, kit, tmp_path):
    job = kit.Job().train([0])
    save_checkpoint(tmp_path, job.model, job.optimizer, extra={"a": Holder(1), "b": Holder(1)})
    job, first, second = kit.Job(seed=1), Holder(2), Holder(2)
    before = job.snapshot(), torch.get_rng_state()
    with pytest.raises(ValueError, match=r"'c' was not saved\n.*has 'a', 'b'"):
        load_checkpoint(tmp_path, job.model, job.optimizer, extra={"a": first, "c": second})
    if with_comms.rank == 1:
        second.load_state_dict = lambda state: 1 / 0
    with pytest.raises(RuntimeError, match=r"ZeroDivisionError.*on rank 1"):
        load_checkpoint(tmp_path, job.model, job.optimizer, extra={"a": first, "b": second})
    assert (first.value, second.value) == (2, 2)
    kit.assert_identical((job.snapshot(), torch.get_rng_state()), before)


class Cached(nn.Linear):
    """Saves a tensor that it has only once it has run, and a buffer that grows."""

    def __init__(self):
        super().__init__(3, 3)
        self.cache = None
        self.register_buffer("history", torch.empty(0))

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.cache is not None:
            destination[f"{prefix}cache"] = self.cache

    def _load_from_state_dict(self, state, prefix, *rest):
        self.cache = state.pop(f"{prefix}cache", None)
        self.history.resize_(state[f"{prefix}history"].shape)
        super()._load_from_state_dict(state, prefix, *rest)


def save_note(module, state, prefix, metadata):
    state[f"{prefix}note"] = module.note
    state[f"{prefix}for_other_readers"] = "v1"
    state[f"{prefix}renamed"] = state.pop(f"{prefix}weight")


def load_note(module, state, prefix, *rest):
    module.note = state.pop(f"{prefix}note")
    if module.note == "refused":
        raise ValueError("the hook refuses")
    state[f"{prefix}weight"] = state.pop(f"{prefix}renamed")


def hooked(seed, note):
    torch.manual_seed(seed)
    model = nn.Sequential(Cached(), nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].note = note
    model[1]._register_state_dict_hook(save_note)
    model[1]._register_load_state_dict_pre_hook(load_note, with_module=True)
    return model


def in_units(model):
    model[0], model[1] = checkpoint_wrapper(FSDP(model[0])), FSDP(model[1])
    return FSDP(model)


@pytest.mark.world_size(2, device="cpu")
def test_state_that_hooks_keep_comes_back_under_any_wrapping(with_comms, kit, tmp_path):
    rank = with_comms.rank
    saved = hooked(0, f"of rank {rank}")
    saved[0].cache, saved[0].history = torch.tensor([1.0, rank]), torch.ones(4)
    expected = {name: value.clone() for name, value in saved.named_parameters()}
    save_checkpoint(tmp_path, in_units(saved))
    for wrap in (in_units, DDP, nn.parallel.DistributedDataParallel, lambda model: model):
        model = hooked(1, "fresh")
        first, second, _ = model
        wrapped = wrap(model)
        load_checkpoint(tmp_path, wrapped)
        assert second.note == f"of rank {rank}"
        assert (first.cache.tolist(), first.history.tolist()) == ([1, rank], [1] * 4)
        state = full_state_dict(model if wrap is not in_units else wrapped)
        kit.assert_identical(state["1.renamed"], expected["1.weight"])
        kit.assert_identical(state["2.bias"], expected["2.bias"])

    model = hooked(1, "fresh")
    model[1] = nn.Linear(3, 3)
    with pytest.raises(ValueError, match=r"'1\.note' is only in the checkpoint"):
        load_checkpoint(tmp_path, model)


@pytest.mark.world_size(2, device="cpu")
def test_a_hook_that_refuses_changes_nothing(with_comms, kit, tmp_path):
    saved = hooked(0, "refused" if with_comms.rank else "fine")
    saved[0].history = torch.ones(4)
    save_checkpoint(tmp_path, in_units(saved))
    model = in_units(hooked(1, "fresh"))
    with pytest.raises(ValueError, match=r"the hook refuses \(on rank 1\)"):
        load_checkpoint(tmp_path, model)
    state, expected = full_state_dict(model), hooked(1, "fresh").state_dict()
    for text in ("1.note", "1.for_other_readers"):
        assert state.pop(text) == expected.pop(text)
    kit.assert_identical(state, expected)


class Overriding(nn.Linear):
    step = 0

    def state_dict(self):
        return {**super().state_dict(), "step": self.step}

    def load_state_dict(self, state):
        self.step = state.pop("step")
        super().load_state_dict(state)


def test_overrides_with_few_arguments_run_and_gather_nothing(with_comms, tmp_path):
    saved, loaded = (FSDP(Overriding(512, 512, device=with_comms.device)) for _ in range(2))
    saved.module.step = 3
    with record_collectives() as records:
        save_checkpoint(tmp_path, saved)
        load_checkpoint(tmp_path, loaded)
    assert loaded.step == 3
    whole = 512 * 513 * 4
    assert sum(record.nbytes for record in records) < whole / 100
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*.distcp")) < whole * 1.02


def test_hooks_on_a_wrapper_run_and_see_the_loaded_weights(with_comms, tmp_path):
    def build(value):
        model, seen = DDP(nn.Linear(1, 1, device=with_comms.device)), []
        nn.init.constant_(model.module.bias, value)
        model.register_load_state_dict_post_hook(lambda *_: seen.append(model.module.bias.item()))
        return model, seen

    save_checkpoint(tmp_path, build(1)[0])
    model, seen = build(2)
    load_checkpoint(tmp_path, model)
    assert seen == [1]


def test_what_a_hook_computes_from_a_sharded_weight_loads_anywhere(with_comms, tmp_path):
    def save_half(module, state, prefix, metadata):
        state["weight"], state["transposed"] = state["weight"].half(), state["weight"].t()

    def load(module, state, *rest):
        module.loaded = state["weight"], state.pop("transposed")

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(5, 3)
        model.register_state_dict_post_hook(save_half)
        model.register_load_state_dict_pre_hook(load)
        return model

    save_checkpoint(tmp_path, FSDP(build(0)))
    weight = build(0).weight.detach()
    for model in (build(1), FSDP(build(1))):
        load_checkpoint(tmp_path, model)
        torch.testing.assert_close(model.loaded, (weight.half(), weight.t()))
        assert model.weight.tolist() == weight.tolist()


class Average:
    def __init__(self, model):
        self.values = [parameter.detach() / 2 for parameter in model.parameters()]

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


def test_sharded_tensors_in_extra_come_back_as_whole_tensors(with_comms, tmp_path):
    models = [FSDP(nn.Linear(5, 3), device_id=with_comms.device) for _ in range(2)]
    saved, loaded = map(Average, models)
    save_checkpoint(tmp_path, models[0], extra={"average": saved})
    load_checkpoint(tmp_path, models[1], extra={"average": loaded})
    assert [v.tolist() for v in loaded.values] == [v.tolist() for v in saved.values]


def test_a_buffer_of_another_shape_that_no_hook_resizes_is_refused(tmp_path):
    save_checkpoint(tmp_path, nn.BatchNorm1d(3, affine=False))
    with pytest.raises(ValueError, match="size mismatch for running_mean"):
        load_checkpoint(tmp_path, nn.BatchNorm1d(4, affine=False))
