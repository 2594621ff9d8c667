"""Any optimizer gives the plain result, and steps only with its own rank's state."""

import copy
import functools
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_lite import FSDP, ShardingStrategy, local_shard, save_checkpoint
from fsdp_lite._training import order
from fsdp_lite._training.optimizer_state import ELEMENTWISE, STAMP
from pytest_distgpu import record_collectives

pytestmark = pytest.mark.cpu_suffices

RELEASED = Path(__file__).with_name("released_state")


def layer():
    return nn.Linear(6, 6, bias=False)  # shards of equal size, which no size check tells apart


class Scaled(nn.Linear):
    """With a scalar parameter, and on each rank an empty shard."""

    def __init__(self):
        super().__init__(6, 3)
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return super().forward(x) * self.scale


class Lamb(torch.optim.Optimizer):
    """Scales each update by the ratio of two norms, which it reads as numbers."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            moment = self.state[p].setdefault("moment", torch.zeros_like(p)).lerp_(p.grad, 0.1)
            self.state[p]["trust"] = trust = p.norm() / moment.norm().clamp(min=1e-9)
            p.sub_(moment, alpha=0.01 * min(trust.item(), 10))


class Lookahead(torch.optim.Optimizer):
    """Like most wrappers of an optimizer, it skips the `__init__` of its base."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, {}
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}
        self._patch_step_function()

    def step(self):
        self.inner.step()


def use(pair, make):
    pair.optimizers = [make(list(model.parameters())) for model in pair.models]


def assert_same_optimizer_state(pair):
    plain, wrapped = (optimizer.state_dict()["state"] for optimizer in pair.optimizers)
    assert {i: list(state) for i, state in wrapped.items()} == {
        i: list(s) for i, s in plain.items()
    }
    for index, state in plain.items():
        for name, value in state.items():
            found = wrapped[index][name]
            assert found.shape == value.shape
            torch.testing.assert_close(torch.empty_like(value).copy_(found), value)


def test_torchs_elementwise_optimizers_and_their_subclasses_send_nothing(twins):
    for kind, options in [
        *((kind, {"foreach": foreach}) for kind in ELEMENTWISE for foreach in (False, True)),
        (torch.optim.SGD, {"momentum": 0.9, "fused": True}),
        (torch.optim.Adam, {"amsgrad": True, "fused": True}),
    ]:
        pair = twins(Scaled, FSDP)
        for cls in (kind, type("MuonLikeLamb", (kind,), {})):
            print(kind, cls, options)
            use(pair, functools.partial(cls, lr=0.01, **options))
            for _ in range(2):
                pair.both()
                with record_collectives() as calls:
                    for optimizer in pair.optimizers:
                        optimizer.step()
                        optimizer.zero_grad()
                assert calls == [] or (kind is torch.optim.Rprop and cls is not kind)
            assert_same_optimizer_state(pair)
        pair.assert_same_state()


@pytest.mark.world_size(3)
def test_optimizers_that_need_whole_tensors(twins):
    pair = twins(Scaled, FSDP)
    makers = [Lamb, torch.optim.Adafactor, functools.partial(torch.optim.Adafactor, foreach=True)]
    if hasattr(torch.optim, "Muon"):
        makers.append(lambda parameters: torch.optim.Muon(parameters[:1], lr=0.02))
    for make in makers:
        print(make)
        use(pair, make)
        pair.train()
        assert_same_optimizer_state(pair)
        for model in pair.models:
            model.zero_grad()


def test_closures_and_hooks_see_whole_parameters(twins):
    pair = twins(layer, FSDP)
    x, _ = pair.batches()
    for model in pair.models:
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def closure(model=model):
            model.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)
        model.zero_grad()
    for optimizer, model in zip(pair.optimizers, pair.models, strict=True):
        optimizer.register_step_pre_hook(
            lambda *_, w=model.weight: setattr(w, "grad", w.grad / w.grad.norm())
        )
    pair.train()


def test_a_step_that_raises_leaves_the_optimizer_whole(twins):
    pair = twins(layer, FSDP)
    pair.train()
    pair.both()
    pair.optimizers[1].param_groups[0]["weight_decay"] = "much"
    with pytest.raises(TypeError):
        pair.optimizers[1].step()
    pair.optimizers[1].param_groups[0]["weight_decay"] = 0.01
    assert_same_optimizer_state(pair)
    pair.step()


@pytest.fixture
def trained(twins):
    pair = twins(layer, FSDP)
    use(pair, functools.partial(torch.optim.Adam, lr=0.05))
    pair.train()
    return pair


def resume(pair, state):
    pair.optimizers[1] = torch.optim.Adam(pair.wrapped.parameters(), 0.05)
    pair.optimizers[1].load_state_dict(state)


def saved_by(rank, optimizer, folder):
    dist.barrier()
    torch.save(optimizer.state_dict(), folder / str(dist.get_rank()))
    dist.barrier()
    return torch.load(folder / str(rank))


def test_each_rank_resumes_from_its_own_state(with_comms, trained, tmp_path, monkeypatch):
    resume(trained, saved_by(with_comms.rank, trained.optimizers[1], tmp_path))
    trained.train()
    assert_same_optimizer_state(trained)
    trained.optimizers[1] = Lookahead(trained.optimizers[1])
    trained.train()

    monkeypatch.setattr(order, "_PATIENCE", 0.05)
    state = saved_by(with_comms.rank, trained.optimizers[1].inner, tmp_path)
    if with_comms.rank == 0:  # alone
        trained.optimizers[1].inner.load_state_dict(state)
    with pytest.raises(RuntimeError, match="a state that each loaded"):
        trained.train()


def test_the_state_of_another_rank_is_refused_on_all(with_comms, trained, tmp_path):
    first, other = (saved_by(r, trained.optimizers[1], tmp_path) for r in (0, 1 - with_comms.rank))
    trained.both()
    resume(trained, first)
    for use_it in (
        trained.optimizers[1].step,
        Lookahead(trained.optimizers[1]).step,
        lambda: save_checkpoint(tmp_path / "all", trained.wrapped, trained.optimizers[1]),
    ):
        with pytest.raises(RuntimeError, match=r"optimizer state that was loaded.*save_checkpoint"):
            use_it()
    resume(trained, other)
    with pytest.raises(RuntimeError, match=f"has shard {1 - with_comms.rank} of 2 of 'weight'"):
        trained.optimizers[1].step()
    trained.assert_same_state()

    master = trained.wrapped.weight.detach().float().requires_grad_()
    master.grad = master.detach() * 2
    optimizer = torch.optim.Adam([master])
    optimizer.step()
    optimizer.load_state_dict(saved_by(0, optimizer, tmp_path))
    with pytest.raises(RuntimeError, match="optimizer state that was loaded"):
        optimizer.step()


def test_the_state_of_whole_parameters_is_sharded(twins):
    pair = twins(Scaled, FSDP)
    use(pair, torch.optim.NAdam)
    pair.train()
    pair.optimizers[1].load_state_dict(copy.deepcopy(pair.optimizers[0].state_dict()))
    pair.train()
    for parameter, state in pair.optimizers[1].state.items():
        assert local_shard(state["exp_avg"]).shape == local_shard(parameter).shape


def released(form, rank, name, **options):
    """The stored state in a new optimizer, and the plain model and optimizer that it is of."""
    program = runpy.run_path(str(RELEASED / "make.py"))
    make = program["OPTIMIZERS"][name]
    plain = program["Model"]()
    reference = make(plain.parameters())
    program["train"](plain, reference)
    model = FSDP(copy.deepcopy(plain), **options)
    optimizer = make(model.parameters())
    optimizer.load_state_dict(torch.load(RELEASED / f"{form}_{rank}.pt")[name])
    return program["train"], (plain, reference), (model, optimizer)


@pytest.mark.world_size(2, device="cpu")
def test_the_state_that_each_rank_saved_with_a_release_loads(with_comms):
    for form in ("unstamped", "stamped", "pickled"):
        for name in ("adam", "own_adam", "sgd"):
            print(form, name)
            train, plain, wrapped = released(form, with_comms.rank, name)
            train(*plain)
            train(*wrapped)
            torch.testing.assert_close(wrapped[0].state_dict(), plain[0].state_dict())
            assert STAMP not in wrapped[1].state_dict()["param_groups"][0]


@pytest.mark.world_size(2, device="cpu")
def test_the_state_that_another_rank_saved_with_a_release_is_refused(with_comms):
    other, no_shard = 1 - with_comms.rank, {"sharding_strategy": ShardingStrategy.NO_SHARD}
    for form, rank, options, message in [
        ("stamped", 0, {}, "optimizer state that was loaded.*save_checkpoint"),
        ("stamped", other, {}, f"is for shard {other} of 2.*holds shard {with_comms.rank} of 2"),
        ("stamped", other, no_shard, "but this rank holds whole parameters"),
        ("unstamped", other, {}, "elements in 'exp_avg' of 'scale'"),
    ]:
        train, _, wrapped = released(form, rank, "adam", **options)
        with pytest.raises(RuntimeError, match=message):
            train(*wrapped)
