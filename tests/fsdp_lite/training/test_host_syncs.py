"""An ordinary step neither reads a tensor on the host nor copies one from there."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fsdp_lite import DDP, FSDP, ModuleWrapPolicy, ShardingStrategy, _collectives
from pytest_distgpu import record_collectives

by_layer = functools.partial(FSDP, auto_wrap_policy=ModuleWrapPolicy({nn.Linear}))
hybrid = functools.partial(by_layer, sharding_strategy=ShardingStrategy.HYBRID_SHARD)
small_buckets = functools.partial(DDP, bucket_cap_mb=1e-4)


def mlp():
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 2))


@pytest.fixture
def gpu_path(monkeypatch):
    """The wrappers treat CPU tensors as they would a GPU's."""
    for module in ("buckets", "flat", "gradients", "groups"):
        monkeypatch.setattr(f"fsdp_lite._training.{module}.is_free_to_read", lambda tensor: False)
    assert_async = torch._assert_async

    def as_on_cuda(condition, message):
        assert len(message) < 255
        assert_async(condition, message)

    monkeypatch.setattr(torch, "_assert_async", as_on_cuda)


@contextlib.contextmanager
def host_traffic():
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            # lift_fresh takes in the data of torch.tensor().
            if func._opname in ("_local_scalar_dense", "equal", "nonzero", "lift_fresh"):
                seen.append(func._opname)
            return func(*args, **(kwargs or {}))

    tolist = torch.Tensor.tolist
    with pytest.MonkeyPatch.context() as patch, Watcher():
        patch.setattr(torch.Tensor, "tolist", lambda t: seen.append("tolist") or tolist(t))
        yield seen


def test_the_watcher_sees_into_backward(with_comms):
    loss = DDP(mlp())(torch.ones(6)).sum()
    with host_traffic() as seen:
        loss.backward()
        torch.tensor([1]).item()
    assert seen == ["tolist", "lift_fresh", "_local_scalar_dense"]


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(small_buckets, id="ddp"),
        pytest.param(functools.partial(DDP, find_unused_parameters=True), id="find_unused"),
        pytest.param(by_layer, id="fsdp"),
        pytest.param(hybrid, id="hybrid", marks=pytest.mark.world_size(4)),
    ],
)
def test_an_ordinary_step(twins, gpu_path, monkeypatch, wrap):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    pair = twins(mlp, wrap)
    for _ in range(2):
        with host_traffic() as seen:
            pair.both(sync=False)
            pair.both()
            if isinstance(pair.wrapped, FSDP):
                pair.wrapped.clip_grad_norm_(1e9)
        assert seen == []
        pair.step()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(small_buckets, id="ddp", marks=pytest.mark.world_size(2)),
        pytest.param(by_layer, id="fsdp", marks=pytest.mark.world_size(2)),
        pytest.param(hybrid, id="hybrid", marks=pytest.mark.world_size(4)),
    ],
)
def test_an_ordinary_step_on_gpus(with_comms, monkeypatch, wrap):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    model = wrap(nn.Sequential(*mlp(), nn.BatchNorm1d(2)).to(with_comms.device))
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.randn(4, 6, device=with_comms.device)
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(3):
        with model.no_sync():
            model(x).square().mean().backward()
        loss = model(x).square().mean()
        loss.backward()
        if isinstance(model, FSDP):
            model.clip_grad_norm_(1.0)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="synchroniz"):
        loss.item()
    torch.cuda.set_sync_debug_mode("default")


class Reuses(nn.Sequential):
    """Once `recomputes` is set, the last layer's gradient comes twice in one backward."""

    recomputes = False

    def forward(self, x):
        x = self[0](x)
        x = checkpoint(self[1], x, use_reentrant=True) if self.recomputes else x
        return self[1](x)


def test_ddp_needs_no_votes_for_a_reentrant_checkpoint_that_starts_late(twins, gpu_path):
    pair = twins(lambda: Reuses(*mlp()[:2]), small_buckets)
    pair.train()
    pair.plain.recomputes = pair.wrapped.module.recomputes = True
    pair.train()


def test_ddp_with_a_parameter_that_one_rank_uses(twins, gpu_path):
    def build():
        model = mlp()
        return type("Skips", (nn.Sequential,), {"forward": skips})(*model)

    def skips(model, x):
        marked = x[:, :1] > 0
        return model[2](torch.where(marked, model[0](x), x) if marked.any() else x)

    twins(build, functools.partial(small_buckets, find_unused_parameters=True)).train()


def test_ddp_overlaps_from_the_second_step(with_comms):
    layers, sent = mlp(), []
    layers[0].register_forward_hook(
        lambda m, x, y: y.register_hook(lambda _: sent.append(len(calls))) and None
    )
    model = small_buckets(layers)
    for _ in range(2):
        with record_collectives() as calls:
            model(torch.ones(6)).sum().backward()
    assert sent == [0, 1]


@pytest.mark.world_size(4)
def test_the_sum_between_nodes_runs_beside_backward(with_comms, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    layers, events = nn.Sequential(*mlp()[:2], *mlp()), []
    all_reduce = _collectives.all_reduce

    def watched(tensor, *args):
        pending = all_reduce(tensor, *args)
        if not tensor.is_floating_point():
            return pending
        events.append("start")
        return _collectives.Pending([pending], lambda: events.append("wait") or tensor)

    monkeypatch.setattr(_collectives, "all_reduce", watched)
    for layer in layers:
        layer.register_forward_hook(
            lambda m, x, y: y.register_hook(lambda _: events.append("compute")) and None
        )
    hybrid(layers)(torch.ones(6)).sum().backward()
    assert events[:7] == ["compute", "compute", "start", "compute", "wait", "start", "compute"]
