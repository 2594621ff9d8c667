"""The models, batches and optimizers that assert_parity takes, and those that it refuses."""

import collections
import copy
import dataclasses
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

from pytest_distgpu import ParityError, assert_parity

on_cpu = pytest.mark.world_size(2, device="cpu")

Pair = collections.namedtuple("Pair", "x note")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    weight: torch.Tensor


def mean_square(model, batch):
    return model(batch).square().mean()


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="with_comms"):
        assert_parity(nn.Linear(2, 2), DDP, [torch.ones(2, 2)], mean_square)


def test_the_error_is_an_assertion():
    assert issubclass(ParityError, AssertionError)


@on_cpu
def test_each_rank_gets_its_slice_of_rank_zeros_batch_in_any_structure(with_comms):
    x = torch.arange(8.0).view(4, 2)
    own = x + 100 * with_comms.rank
    batch = {
        "pair": Pair(own, "text"),
        "nested": [collections.UserDict(x=own), None],
        "record": Record(own, torch.tensor(2.0)),
    }
    seen = []

    def loss_fn(model, batch):
        assert (batch["pair"].note, batch["nested"][1], batch["record"].weight) == ("text", None, 2)
        assert torch.equal(batch["pair"].x, batch["nested"][0]["x"])
        assert torch.equal(batch["pair"].x, batch["record"].x)
        seen.append(batch["pair"].x.tolist())
        return mean_square(model, batch["pair"].x)

    assert_parity(nn.Linear(2, 2), DDP, iter([batch]), loss_fn)
    assert seen == [x.tolist(), x.chunk(2)[with_comms.rank].tolist()]


@on_cpu
def test_the_model_and_the_batches_are_left_unchanged(with_comms):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(2, 2))
    batches = torch.randn(3, 4, 2)
    state, original = copy.deepcopy(model.state_dict()), batches.clone()
    with torch.no_grad():
        assert_parity(model, DDP, batches, mean_square)
    torch.testing.assert_close((model.state_dict(), batches), (state, original), rtol=0, atol=0)
    assert model[1].weight.grad is None


@on_cpu
def test_unusual_parameters_and_optimizers(with_comms):
    tokens = [torch.randint(5, (4,)) for _ in range(3)]
    sparse = nn.Embedding(5, 2, sparse=True)
    assert_parity(sparse, DDP, tokens, mean_square, optimizer=torch.optim.SparseAdam)

    model = nn.Linear(2, 2, dtype=torch.cfloat)
    batches = torch.randn(2, 4, 2, dtype=torch.cfloat)
    assert_parity(model, DDP, batches, lambda model, batch: model(batch).abs().mean())

    model = nn.Linear(2, 2)
    model.count = nn.Parameter(torch.tensor(3), requires_grad=False)
    model.empty = nn.Parameter(torch.empty(0), requires_grad=False)
    model.register_buffer("mask", torch.tensor([True, False]))
    batches = torch.randn(3, 4, 2)
    assert_parity(model, DDP, batches, mean_square, optimizer=lambda p: torch.optim.Adam(p[:1]))


def own_group(*groups):
    return dist.new_subgroups_by_enumeration(list(groups))[0]


def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[: len(shape)])


def overlapping():
    return [dist.new_group([0, 1]), dist.new_group([1, 2]), dist.new_group([0, 2])][dist.get_rank()]


BAD_GROUPS = {
    "overlapping": (overlapping, r"rank 0 gave the ranks \[0, 1\], and rank 1 gave \[1, 2\]"),
    "uneven": (lambda: own_group([0, 1], [2]), r"rank 2 gave the ranks \[2\].*of one size"),
    "outsider": (lambda: dist.new_group([0, 1]), "On rank 2, .* this rank is not in"),
    "outside_the_mesh": (lambda: DeviceMesh("cpu", [0, 1]), "On rank 2, .* this rank is not in"),
    "true_and_false": (lambda: dist.get_rank() == 0, r"do not partition.*rank 1 gave \[1\]"),
    "whole_mesh": (lambda: mesh_of(3, 1), r"2 dimensions \('dp', 'tp'\).*mesh\['dp'\]"),
    "size": (lambda: 3, "is 3. It must be True"),
    "none_on_one_rank": (lambda: dist.get_rank() < 2 or None, "On rank 2, data_parallel is None"),
}


@pytest.mark.world_size(3, device="cpu")
@pytest.mark.parametrize("case", BAD_GROUPS)
def test_bad_data_parallel_groups_are_refused_on_every_rank_before_training(with_comms, case):
    build, message = BAD_GROUPS[case]

    def never(*arguments):
        pytest.fail("training began")

    with pytest.raises((TypeError, ValueError), match=message):
        assert_parity(nn.Linear(2, 2), never, [torch.randn(6, 2)], never, data_parallel=build())


@on_cpu
def test_bad_arguments_are_refused_on_every_rank(with_comms):
    rank, batch = with_comms.rank, torch.randn(4, 2)
    good = {
        "model": nn.Linear(2, 2),
        "parallelize": DDP,
        "batches": [batch],
        "loss_fn": mean_square,
    }
    cases = [
        ({"model": nn.Linear}, TypeError, "model must be a torch.nn.Module"),
        ({"model": DDP(nn.Linear(2, 2))}, ValueError, "already wrapped"),
        ({"model": nn.Linear(2, 2, device="meta")}, ValueError, "'weight' has no values"),
        ({"model": nn.LazyLinear(2)}, ValueError, "'weight' has no values"),
        ({"model": nn.Linear(2, 2).requires_grad_(False)}, ValueError, "nothing to train"),
        ({"model": nn.Linear(2, 2 + rank)}, ValueError, "disagree on the model's 'weight'"),
        ({"parallelize": nn.Linear(2, 2)}, TypeError, "parallelize must be a function"),
        ({"parallelize": lambda model: None}, TypeError, "parallelize returned NoneType"),
        ({"batches": []}, ValueError, "batches is empty"),
        ({"batches": itertools.repeat(batch)}, ValueError, "islice"),
        ({"batches": {"x": batch}}, ValueError, r"batches\[0\] \(str\) has no tensor"),
        ({"batches": [batch, batch[:3]]}, ValueError, r"batches\[1\] has 3 samples"),
        ({"batches": [batch[:0]]}, ValueError, "has 0 samples"),
        ({"batches": [(batch, batch[:2])]}, ValueError, "disagree on the number of samples"),
        ({"batches": [batch] * (1 + rank)}, ValueError, "disagree on the number of batches"),
        ({"batches": [batch[: 2 + 2 * rank]]}, ValueError, r"disagree on batches\[0\]"),
        ({"loss_fn": nn.MSELoss()}, TypeError, "function of the model and a batch"),
        ({"loss_fn": lambda model, x: model(x)}, TypeError, r"got shape \[4, 2\]"),
        ({"loss_fn": lambda model, x: 1.0}, TypeError, "got float"),
        ({"optimizer": torch.optim.SGD([batch])}, TypeError, "optimizer must be a function"),
        ({"batches": [batch[:2].repeat(2, 1)]}, ValueError, "would get the same samples"),
        ({"loss_fn": lambda _, x: good["model"](x).mean()}, ValueError, "no parameter a gradient"),
        (
            {"optimizer": lambda _: torch.optim.SGD(good["model"].parameters())},
            ValueError,
            "an optimizer of the original model",
        ),
        ({"optimizer": list}, TypeError, "returned list, not an optimizer"),
        ({"batches": [batch[:1]]}, ValueError, "say with data_parallel="),
        ({"forward_backward": True}, TypeError, "forward_backward must be a function"),
        ({"forward_backward": lambda *_: None}, ValueError, "returned None on every rank"),
        ({"forward_backward": lambda *_: [1.0] if rank else 1.0}, TypeError, "list on rank 1"),
        ({"accumulate": 0}, ValueError, "accumulate must be"),
        ({"accumulate": 2}, ValueError, "would go unchecked"),
        ({"rtol": float("nan")}, ValueError, "rtol must be"),
        ({"atol": -1}, ValueError, "atol must be"),
        ({"max_norm": 1 + rank}, ValueError, "disagree on the options"),
    ]
    for change, kind, message in cases:
        with pytest.raises(kind, match=message):
            assert_parity(**{**good, **change})
