"""torch's own wrappers pass, and fail once they are misconfigured."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.nn.parallel import DistributedDataParallel

from pytest_distgpu import ParityError, assert_parity, record_collectives


class Block(nn.Module):
    """Attention whose key bias has a gradient of zero in theory, and of rounding in practice."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = nn.Linear(9, 9), nn.Linear(9, 9), nn.Linear(9, 9)
        self.norm = nn.LayerNorm(9)

    def forward(self, x):
        weights = (self.query(x) @ self.key(x).mT).softmax(-1)
        return self.norm(x + weights @ self.value(x).relu())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 9)
        self.module = nn.Sequential(Block(), Block())  # the name that DDP uses too
        self.head = nn.Linear(9, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.module(self.embed(tokens))) / 3


def loss_fn(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def check(comms, parallelize, model=Net, batches=2, **options):
    torch.manual_seed(0)
    tokens = [torch.randint(11, (6, 5), device=comms.device) for _ in range(batches)]
    assert_parity(model().to(comms.device), parallelize, tokens, loss_fn, **options)


def fsdp1(model, **options):
    device = next(model.parameters()).device
    wrap = functools.partial(FullyShardedDataParallel, device_id=device, **options)
    model.module[0] = wrap(checkpoint_wrapper(model.module[0]))
    return wrap(model)


def fsdp2(model):
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for module in [*model.module, model]:
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "fsdp1_flat": fsdp1,
    "fsdp1_orig_params": functools.partial(fsdp1, use_orig_params=True),
    "fully_shard": fsdp2,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"optimizer": functools.partial(torch.optim.Adam, lr=0.01)}, id="adam"),
        pytest.param(
            {"optimizer": torch.optim.AdamW, "batches": 4, "accumulate": 2, "max_norm": 0.1},
            id="adamw_accumulated_clipped",
            marks=pytest.mark.world_size(3),
        ),
    ],
)
def test_a_correct_wrapper_passes(with_comms, wrapper, options):
    check(with_comms, WRAPPERS[wrapper], **options)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_half_a_percent_in_one_gradient_is_caught_under_adam(with_comms, wrapper):
    def parallelize(model):
        def skew(module, inputs, output):
            output.register_hook(lambda gradient: gradient * 1.005)

        model.module[1].value.register_forward_hook(skew)
        return WRAPPERS[wrapper](model)

    with pytest.raises(ParityError, match=r"step 1: the gradient of 'module\.1\.value\.bias'"):
        check(with_comms, parallelize, optimizer=torch.optim.Adam)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_accumulation_runs_under_no_sync(with_comms, wrapper):
    def reductions(accumulate):
        with record_collectives() as records:
            check(with_comms, WRAPPERS[wrapper], accumulate=accumulate)
        return sum("reduce" in record.op and "float" in str(record.dtype) for record in records)

    assert reductions(1) == 2 * reductions(2) > 0


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Embedding(11, 9), nn.Linear(9, 11)
        self.spare = nn.Linear(2, 2)

    def forward(self, tokens):
        return self.second(self.first(tokens))


@pytest.mark.parametrize("inner", ["fsdp1_flat", "fsdp1_orig_params"])
def test_wrappers_inside_a_plain_root(with_comms, inner):
    def parallelize(model, wrap_second=True):
        options = {"device_id": with_comms.device, "use_orig_params": "orig" in inner}
        model.first = FullyShardedDataParallel(model.first, **options)
        model.spare = FullyShardedDataParallel(model.spare, **options)
        if wrap_second:
            model.second = DistributedDataParallel(model.second)
        return model

    check(with_comms, parallelize, Halves, batches=4, optimizer=torch.optim.AdamW, accumulate=2)
    with pytest.raises(ParityError, match=r"the gradient of 'second\.bias'"):
        check(with_comms, functools.partial(parallelize, wrap_second=False), Halves)


def test_a_model_that_parallelize_rebuilds_is_matched_by_name(with_comms):
    def parallelize(model):
        rebuilt = Net().to(with_comms.device)
        rebuilt.load_state_dict(model.state_dict())
        return DistributedDataParallel(rebuilt)

    check(with_comms, parallelize)


def test_mixed_precision_needs_a_tolerance_and_still_catches_faults(with_comms):
    def parallelize(model, scale=1):
        model.second.register_forward_hook(
            lambda module, inputs, output: output.register_hook(lambda g: g * scale) and None
        )
        policy = MixedPrecision(param_dtype=torch.bfloat16)
        return FullyShardedDataParallel(model, device_id=with_comms.device, mixed_precision=policy)

    def model():
        halves = Halves()
        del halves.spare
        return halves

    with pytest.raises(ParityError, match="lower precision"):
        check(with_comms, parallelize, model)
    check(with_comms, parallelize, model, optimizer=torch.optim.Adam, rtol=0.05)
    with pytest.raises(ParityError, match="the gradient of"):
        check(with_comms, functools.partial(parallelize, scale=2), model, rtol=0.05)
