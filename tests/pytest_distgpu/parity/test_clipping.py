"""A wrong clip is caught whatever max_norm is, and however small the parameter that it misses."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from fsdp_lite import FSDP
from pytest_distgpu import ParityError, assert_parity
from pytest_distgpu._parity import layout
from pytest_distgpu._parity.made_up import MadeUpGradients


class Net(nn.Module):
    """The gradient of `tiny` is lost in the rounding of the norm."""

    def __init__(self):
        super().__init__()
        self.tiny = nn.Parameter(torch.ones(3))
        self.body = nn.Linear(20, 20)

    def forward(self, x):
        return self.body(x) + 1e-4 * self.tiny.sum()


def loss_fn(model, batch):
    return model(batch).square().mean()


def check(device, *, counted=("tiny",), scaled=("tiny",), limit=1.0, epsilon=1e-6, **options):
    def parallelize(model):
        def clip(max_norm):
            gradients = {name: p.grad for name, p in model.named_parameters()}
            body = ["body.weight", "body.bias"]
            norm = torch.cat([gradients[name].flatten() for name in [*body, *counted]]).norm()
            for name in [*body, *scaled] if scaled is not None else []:
                gradients[name] *= (max_norm / (norm + epsilon)).clamp(max=limit)
            return norm

        wrapped = DistributedDataParallel(model)
        wrapped.clip_grad_norm_ = clip
        return wrapped

    options = {"loss_fn": loss_fn, "max_norm": 100, **options}
    assert_parity(Net().to(device), parallelize, torch.randn(2, 4, 20, device=device), **options)


@pytest.mark.world_size(2)
def test_a_wrong_clip_is_caught_though_max_norm_is_never_reached(with_comms):
    check(with_comms.device)
    check(with_comms.device, epsilon=0, loss_fn=lambda m, x: 1e-7 * loss_fn(m, x))
    for fault, message in [
        ({"scaled": None}, r"the clipped gradient of.*max_norm=100 clips little or nothing"),
        ({"scaled": ()}, r"the clipped gradient of 'tiny'"),
        ({"limit": 1e9}, r"the clipped gradient of"),
        ({"counted": ()}, r"the norm of a gradient of 'tiny' alone.*wrapped: 0;.*made up"),
        ({"counted": ("tiny", "tiny")}, r"the norm of a gradient of 'tiny' alone.* = 41.4%"),
    ]:
        with pytest.raises(ParityError, match=f"(?s)^step 1: {message}"):
            check(with_comms.device, **fault)


class Flattened(nn.Module):
    """Each rank keeps half of one padded vector. No gradient is read through its forward pass."""

    def __init__(self, model):
        super().__init__()
        whole = torch.cat([*(p.detach().flatten() for p in model.parameters()), model.tiny[:1] * 0])
        self.shard = nn.Parameter(whole.detach().chunk(2)[dist.get_rank()].clone())

    def forward(self, x):
        return self.shard


@pytest.mark.world_size(2, device="cpu")
def test_made_up_gradients_reach_the_right_elements_under_any_wrapper(with_comms):
    torchs = functools.partial(FullyShardedDataParallel, device_id=with_comms.device)
    mesh = init_device_mesh("cpu", (2,))
    for dtype, parallelize in [
        (torch.float32, FSDP),
        (torch.bfloat16, FSDP),
        (torch.bfloat16, Flattened),
        (torch.float32, torchs),
        (torch.float32, functools.partial(torchs, use_orig_params=True)),
        (torch.float32, functools.partial(fully_shard, mesh=mesh)),
    ]:
        torch.manual_seed(0)
        model = Net().to(dtype)
        weights = {name: p.detach() for name, p in model.named_parameters()}
        wrapped, found, _ = layout.wrap(model, parallelize, weights, is_data_parallel_only=True)
        loss_fn(wrapped.module, torch.randn(4, 20, dtype=dtype)).backward()
        real = wrapped.gradients()
        with MadeUpGradients(wrapped, found) as made_up:
            assert made_up.writable(list(weights)) == list(weights)
            for name in weights:
                made_up.fill_only(name, 0.5)
                for shard in found.shards(wrapped.gradients()):
                    assert (shard.values == (0.5 if shard.name == name else 0)).all()
        torch.testing.assert_close(wrapped.gradients(), real, rtol=0, atol=0)


@pytest.mark.world_size(2, device="cpu")
def test_a_wrapper_that_scales_or_hides_gradients_still_passes(with_comms):
    class Scaled(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model
            for parameter in model.parameters():
                parameter.register_hook(lambda gradient: 4 * gradient)

        def forward(self, x):
            return self.model(x)

        def parity_state(self):
            named = self.model.named_parameters()
            return {name: (p, None if p.grad is None else p.grad / 4) for name, p in named}

        def clip_grad_norm_(self, max_norm):
            return nn.utils.clip_grad_norm_(self.parameters(), 4 * max_norm) / 4

    def shown_by_rank_zero(model):
        named = list(model.named_parameters()) if with_comms.rank == 0 else []
        model.parity_state = lambda: {name: (p, p.grad) for name, p in named}
        return model

    torch.manual_seed(0)
    frozen = functools.partial(torch.optim.SGD, lr=0)
    options = {"max_norm": 0.1, "optimizer": frozen, "data_parallel": False}
    for parallelize in (Scaled, shown_by_rank_zero):
        assert_parity(Net(), parallelize, torch.randn(2, 4, 20), loss_fn, **options)
