"""Ranks that part ways are told which unit or call each is at."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_lite import FSDP, ModuleWrapPolicy, ShardingStrategy, full_state_dict
from fsdp_lite._training import order
from pytest_distgpu import RankFailure, run

X = torch.ones(2, 6)


class Branches(nn.ModuleDict):
    def forward(self, name):
        return self[name](X)


def branches(width=8, strategy="FULL_SHARD"):
    model = Branches({"left": nn.Linear(6, 6), "right": nn.Linear(6, width)})
    policy = ModuleWrapPolicy({nn.Linear})
    return FSDP(model, auto_wrap_policy=policy, sharding_strategy=ShardingStrategy[strategy])


@pytest.mark.world_size(3)
@pytest.mark.parametrize("width", [6, 8], ids=["same_size", "other_size"])
def test_different_units(with_comms, width):
    own, other = ("right", "left") if with_comms.rank == 1 else ("left", "right")
    message = f"this rank needs unit '{own}' while another rank needs unit '{other}'"
    with pytest.raises(RuntimeError, match=message):
        branches(width)(own)


def test_different_units_that_are_not_sharded(with_comms):
    own, other = ("right", "left") if with_comms.rank else ("left", "right")
    with pytest.raises(RuntimeError, match=f"backward ran unit '{own}'; .* of unit '{other}'"):
        branches(strategy="NO_SHARD")(own).sum().backward()


def test_state_dict_against_a_forward_of_the_same_unit(with_comms):
    model = branches()
    with pytest.raises(RuntimeError, match=r"Every rank must call state_dict\(\)"):
        model("left") if with_comms.rank else full_state_dict(model)


def strays_after_some_steps(comms, stray):
    order._PATIENCE = 60  # however slow the machine is
    model = branches()
    for _ in range(3):
        model("left").sum().backward()
    stray(model) if comms.rank == 0 else model("left").sum().backward()


@pytest.mark.parametrize(
    ("stray", "message"),
    [
        (lambda m: m("right"), "needs unit 'right' while another rank needs unit 'left'"),
        (lambda m: m.state_dict(), r"for state_dict\(\) while another rank needs unit 'left'"),
        (lambda m: m.clip_grad_norm_(1), r"Every rank must call clip_grad_norm_\(\)"),
        (lambda m: m.left.weight.norm(), r"of 'left\.weight' while another rank needs unit 'left'"),
    ],
    ids=["unit", "state_dict", "clip", "norm"],
)
def test_a_rank_that_strays_while_the_others_go_on(stray, message):
    with pytest.raises(RankFailure) as raised:
        run(strays_after_some_steps, world_size=2, args=(stray,), device="cpu", timeout=30)
    raised.match(rf"^rank 0: RuntimeError: .*{message}")  # a traceback shows `message` in any case


def logs_alone(comms, others_do):
    order._PATIENCE = 0.3
    weight = branches().left.weight
    for _ in range(3):
        weight.norm()
    weight.norm() if comms.rank == 0 else others_do()


@pytest.mark.parametrize("others_do", [dist.barrier, lambda: os._exit(0)], ids=["barrier", "exit"])
def test_a_rank_that_computes_a_norm_alone_is_told_so(others_do):
    with pytest.raises(RankFailure) as raised:
        run(logs_alone, world_size=2, args=(others_do,), device="cpu", check=False, timeout=30)
    raised.match(r"computes linalg_vector_norm\(\) of 'left\.weight'")
    raised.match("every rank must compute it.*summon_full_params.*local_shard")


def test_a_rank_that_waits_long_says_for_what_and_goes_on(with_comms, monkeypatch, tmp_path):
    model, logged = branches(), []
    store = dist.FileStore(str(tmp_path / "store"))

    def log(message):
        logged.append(message)
        store.set("logged", "")

    if with_comms.rank == 0:
        monkeypatch.setattr(order, "_PATIENCE", 0)
        monkeypatch.setattr(order.logging.getLogger("fsdp_lite"), "warning", log)
    else:
        store.wait(["logged"])
    assert model.state_dict()["right.weight"].shape == (8, 6)
    assert with_comms.rank or "Every rank must call state_dict()" in logged[0]


def test_ordinary_steps_do_not_touch_the_store(with_comms, monkeypatch):
    model, compared = branches(), []
    compare = order.Order._compare
    monkeypatch.setattr(order.Order, "_compare", lambda *a: compared.append(step) or compare(*a))
    for step in range(5):  # noqa: B007
        (model("left").sum() + model("right").sum()).backward()
        model.clip_grad_norm_(1)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert set(compared) == {0, 1}
