"""Which module a wrong loss is traced to, when outputs have another form than the reference's."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_distgpu import ParityError, assert_parity

pytestmark = pytest.mark.world_size(2, device="cpu")


def report_for(*changes):
    """Each change is a layer's index, and a function of its output."""

    def parallelize(model):
        for index, change in changes:
            model[index].register_forward_hook(lambda module, inputs, y, f=change: f(y))
        return model

    def forward_backward(module, batch):
        loss = checkpoint(module, batch, use_reentrant=False).cumsum(1).square().mean()
        loss.backward()
        return loss

    torch.manual_seed(0)
    with pytest.raises(ParityError) as caught:
        assert_parity(
            nn.Sequential(nn.Linear(4, 4), nn.Softmax(1), nn.Linear(4, 4), nn.Tanh()),
            parallelize,
            [torch.randn(3, 4)],
            lambda model, batch: model(batch).cumsum(1).square().mean(),
            data_parallel=False,
            forward_backward=forward_backward,
        )
    return " ".join(str(caught.value).split())


def test_a_fault_in_the_first_module(with_comms):
    assert "agrees: none first that differs: '0'" in report_for((0, lambda y: 2 * y))


def test_a_small_fault_on_one_rank_is_not_put_down_to_precision(with_comms):
    report = report_for((2, lambda y: y + 0.002 * dist.get_rank()))
    assert "on rank 1 " in report
    assert report.endswith("agrees: '1' first that differs: '2'")
    assert "rtol" not in report


def test_a_difference_that_later_outputs_do_not_inherit_is_passed_over(with_comms):
    report = report_for((0, lambda y: y + 1), (3, lambda y: 2 * y))
    assert "agrees: '2' first that differs: '3'" in report


def test_terms_that_are_never_summed(with_comms):
    report = report_for((2, lambda y: y * (0.25, 0.75)[dist.get_rank()]))
    assert "'2', but only once it is summed over the ranks first that differs: '3'" in report


def test_features_that_are_gathered_in_the_wrong_order(with_comms):
    report = report_for((3, lambda y: y.roll(2, 1)))
    assert "differs: '3', which has its values in another order" in report


def test_a_fault_that_does_not_come_back(with_comms):
    errors = iter([1])
    assert "another loss when it ran again" in report_for((2, lambda y: y + next(errors, 0)))


def report_for_flat_loss(parallelize, data_parallel=False, dtype=torch.float32):
    """The loss is mostly a constant, like that of an untrained language model."""
    torch.manual_seed(0)
    with pytest.raises(ParityError) as caught:
        assert_parity(
            nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(dtype),
            parallelize,
            [torch.randn(4, 4).to(dtype)],
            lambda model, batch: 1 + 2e-4 * model(batch).square().mean(),
            data_parallel=data_parallel,
        )
    report = " ".join(str(caught.value).split())
    assert report.startswith("step 1: the gradient of '2.")
    return report


def test_a_wrong_forward_pass_is_located_even_if_the_loss_agrees(with_comms):
    def parallelize(model):
        model[1].register_forward_hook(lambda module, inputs, y: 1.01 * y)
        return model

    report = report_for_flat_loss(parallelize)
    assert "The forward pass is already wrong" in report
    assert report.endswith("agrees: '0' first that differs: '1'")


def test_a_sound_forward_pass_is_not_blamed_for_wrong_gradients(with_comms):
    report = report_for_flat_loss(lambda model: model, data_parallel=True)
    assert "forward pass" not in report
    assert "data_parallel" not in report


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_model_parallelism_is_pointed_out_even_if_the_loss_agrees(with_comms, dtype):
    def average(module, inputs, y):
        total = y.detach().clone()
        dist.all_reduce(total)
        return y + (total / 2 - y.detach())

    def parallelize(model):
        model[1].register_forward_hook(average)
        return model

    assert "Pass data_parallel=False" in report_for_flat_loss(parallelize, True, dtype)


def test_a_nan_is_not_taken_for_model_parallelism(with_comms):
    def parallelize(model):
        model.register_forward_hook(lambda module, inputs, y: y * torch.nan)
        return model

    torch.manual_seed(0)
    with pytest.raises(ParityError, match=r"^step 1: the loss differs") as caught:
        assert_parity(nn.Linear(2, 2), parallelize, torch.randn(1, 4, 2), lambda m, x: m(x).mean())
    assert "data_parallel" not in str(caught.value)
