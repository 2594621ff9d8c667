"""What counts as a difference, and what the error blames."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from pytest_distgpu import ParityError, assert_parity

pytestmark = pytest.mark.world_size(2, device="cpu")


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def data(steps=3, dtype=torch.float32):
    return [(torch.randn(8, 4, dtype=dtype), torch.randn(8, 3, dtype=dtype)) for _ in range(steps)]


def mse(model, batch):
    return (model(batch[0]) - batch[1]).abs().square().mean()


def skewed(factor, name="0.bias"):
    def parallelize(model):
        model.get_parameter(name).register_hook(lambda gradient: gradient * factor)
        return DDP(model)

    return parallelize


@pytest.mark.parametrize(
    ("dtype", "error"),
    [(torch.float64, 1e-8), (torch.float32, 5e-4), (torch.float16, 0.05), (torch.bfloat16, 0.25)],
    ids=str,
)
def test_the_default_tolerance_follows_the_dtype(with_comms, dtype, error):
    model, batches = mlp().to(dtype), data(dtype=dtype)
    assert_parity(model, DDP, batches, mse)
    with pytest.raises(ParityError, match=r"the gradient of '0\.bias'"):
        assert_parity(model, skewed(1 + error), batches, mse)


def test_given_tolerances_loosen_and_tighten(with_comms):
    assert_parity(mlp(), skewed(1.005), data(), mse, rtol=0.01)
    assert_parity(mlp(), skewed(1.005), data(), mse, atol=0.01)
    assert_parity(mlp(), skewed(1.00002), data(), mse)
    with pytest.raises(ParityError, match=r"the gradient of '0\.bias'"):
        assert_parity(mlp(), skewed(1.00002), data(), mse, rtol=5e-6, atol=0)


def test_the_scale_of_the_loss_does_not_matter(with_comms):
    for scale in (1e-12, 1e12):

        def loss_fn(model, batch, scale=scale):
            return scale * mse(model, batch)

        assert_parity(mlp(), DDP, data(), loss_fn, optimizer=torch.optim.Adam)
        with pytest.raises(ParityError, match=r"step 1: the gradient of '0\.bias'"):
            assert_parity(mlp(), skewed(1.005), data(), loss_fn, optimizer=torch.optim.Adam)


def test_a_tiny_gradient_beside_large_ones_is_still_checked(with_comms):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))
    model[1].weight.data *= 1e-9
    with pytest.raises(ParityError, match=r"step 1: the gradient of '0\.bias'"):
        assert_parity(model, skewed(1.005), data(), mse)


def test_half_a_percent_of_an_update_is_caught(with_comms):
    rates = iter([1e-3, 1.005e-3 if with_comms.rank else 1e-3])
    with pytest.raises(ParityError, match=r"step 1: the weight '0\.weight' .* on rank 1\n"):
        assert_parity(mlp(), DDP, data(), mse, optimizer=lambda p: torch.optim.Adam(p, next(rates)))


def test_a_wrong_loss_names_its_step_and_rank(with_comms):
    def parallelize(model):
        errors = iter([0, 0, 0.1 * with_comms.rank])
        model.register_forward_hook(lambda module, inputs, output: output + next(errors))
        return DDP(model)

    with pytest.raises(ParityError, match=r"^step 3: the loss differs .* on rank 1\n"):
        assert_parity(mlp(), parallelize, data(), lambda model, batch: model(batch[0]).mean())


def test_rounding_does_not_build_up_under_adam(with_comms):
    optimizer = functools.partial(torch.optim.Adam, lr=0.05, eps=1e-12)
    model = mlp(nn.Linear(8, 1), nn.Softmax(1), nn.Linear(1, 8))  # zero gradients before the end
    assert_parity(model, DDP, data(30), mse, optimizer=optimizer)


def test_a_loss_and_gradients_that_are_zero_but_for_rounding_pass(with_comms):
    def parallelize(model):
        model[0].register_forward_hook(lambda module, inputs, output: output * 3 / 3)
        return DDP(model)

    model = nn.Sequential(nn.Linear(4, 7), nn.LayerNorm(7))
    assert_parity(model, parallelize, data(1), lambda model, batch: model(batch[0]).mean())


def test_a_relu_that_rounds_to_the_other_side_in_a_smaller_batch_passes(with_comms):
    class Kink(nn.Module):
        def forward(self, x):
            # A matrix product rounds by the size of the batch. Here that is made certain.
            x = x.clone()
            x[:, 0] += torch.where(x[:, 1] > 100, (len(x) - 300) * 1e-9 - x[:, 0].detach(), 0)
            x[:, 1] = 0
            return x.relu()

    model = nn.Sequential(nn.Linear(8, 8), Kink())
    nn.init.eye_(model[0].weight)
    batch = torch.rand(400, 8)
    batch[0, 1] = 101
    model[0].weight.requires_grad_(False)

    def loss_fn(model, batch):
        return model(batch).mean()

    assert_parity(model, DDP, [batch], loss_fn)
    with pytest.raises(ParityError, match=r"the gradient of '0\.bias'"):
        assert_parity(model, DDP, [batch], loss_fn, atol=0)


def test_autocast_in_the_loss_passes(with_comms):
    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return F.mse_loss(model(batch[0]).float(), batch[1])

    assert_parity(mlp(), DDP, data(), loss_fn, optimizer=torch.optim.AdamW)


def test_nan_on_both_sides_is_no_pass(with_comms):
    batches = data()
    batches[1][0][0, 0] = torch.nan
    with pytest.raises(ParityError, match=r"(?s)step 2: the loss.*nothing to compare with"):
        assert_parity(mlp(), DDP, batches, mse)


def test_dropout_is_blamed(with_comms):
    model = mlp(nn.Dropout(0.1))
    with pytest.raises(ParityError, match=r"dropout in '1'.*no single-process equal"):
        assert_parity(model, DDP, data(), mse)
    assert_parity(model.eval(), DDP, data(), mse)


def test_batch_statistics_are_blamed(with_comms):
    model = mlp(nn.BatchNorm1d(8))
    with pytest.raises(ParityError, match=r"batch statistics \('1'\).*no single-process equal"):
        assert_parity(model, DDP, data(), mse)
    assert_parity(model.eval(), DDP, data(), mse)


def test_buffers_that_start_apart_are_blamed(with_comms):
    def parallelize(model):
        for parameter in model.parameters():
            dist.broadcast(parameter.data, src=0)
        return model

    model = mlp(nn.BatchNorm1d(8)).eval()
    model[1].running_mean += with_comms.rank
    with pytest.raises(ParityError, match=r"different values of '1\.running_mean'"):
        assert_parity(model, parallelize, data(), mse)


def test_the_second_look_leaves_a_model_with_state_as_it_was(with_comms):
    class Alternating(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.calls = nn.ModuleList([mlp(), mlp()]), 0
            self.register_buffer("scale", torch.ones(()))
            self.shift = nn.Parameter(torch.ones(1))  # softmax ignores it: each step looks twice

        def forward(self, x):
            self.calls += 1
            self.scale *= 2
            return (self.layers[self.calls % 2](x) + self.shift).softmax(1) * self.scale.item()

    parallelize = functools.partial(DDP, find_unused_parameters=True)
    assert_parity(Alternating(), parallelize, data(4), mse, optimizer=torch.optim.AdamW)
