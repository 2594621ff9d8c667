"""How assert_parity finds where each element went, and what it says when it cannot."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from pytest_distgpu import ParityError, assert_parity

pytestmark = pytest.mark.world_size(2, device="cpu")


class Shuffled(nn.Module):
    """Keeps every element in one flat parameter, in an order of this rank's own, with padding."""

    def __init__(self, model, padding=0.0):
        super().__init__()
        self.inner = [model]
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        generator = torch.Generator().manual_seed(dist.get_rank())
        self.order = torch.randperm(len(flat), generator=generator)
        self.flat = nn.Parameter(F.pad(flat[self.order], (0, 3), value=padding))

    def forward(self, x):
        whole = dict(self.inner[0].named_parameters())
        parts = self.flat[self.order.argsort()].split([p.numel() for p in whole.values()])
        values = {n: part.view_as(whole[n]) for n, part in zip(whole, parts, strict=True)}
        return torch.func.functional_call(self.inner[0], values, x)


def check(parallelize, dtype=torch.float32, width=4, seed=0, **options):
    torch.manual_seed(seed)
    assert_parity(
        nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4)).to(dtype),
        parallelize,
        torch.randn(2, 3, 4, dtype=dtype),
        lambda model, batch: model(batch).abs().square().mean(),
        **{"data_parallel": False, **options},
    )


@pytest.mark.filterwarnings("ignore:Complex modules")
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.cfloat], ids=str)
def test_any_order_is_found_even_with_more_elements_than_the_dtype_can_count(with_comms, dtype):
    check(Shuffled, dtype, width=50, optimizer=torch.optim.Adam)


def test_padding_need_not_be_zero(with_comms):
    check(lambda model: Shuffled(model, padding=0.25))


def test_a_wrong_element_is_reported_at_its_place_in_the_plain_model(with_comms):
    def parallelize(model):
        module = Shuffled(model)
        wrong = F.pad(module.order == 4 * 4 + 4 + 6, (0, 3)) * with_comms.rank
        module.flat.register_hook(lambda gradient: gradient + wrong)
        return module

    report = r"the gradient of '2.weight' .* on rank 1\n  1 of 16 elements, the worst at \[1, 2\]"
    with pytest.raises(ParityError, match=report):
        check(parallelize)


def test_a_transposed_square_under_its_own_name_is_found(with_comms):
    def parallelize(model):
        layer = model[0]
        layer.weight = nn.Parameter(layer.weight.detach().T.clone())
        layer.forward = lambda x: x @ layer.weight + layer.bias
        return model

    check(parallelize)


def test_a_copy_that_is_not_updated_is_caught(with_comms):
    rates = iter([0.1, 0.0 if with_comms.rank else 0.1])
    with pytest.raises(ParityError, match=r"^step 1: the weight '0.weight' .* on rank 1\n"):
        check(Shuffled, optimizer=lambda params: torch.optim.SGD(params, next(rates)))


def test_a_further_copy_beside_the_whole_parameters_is_compared(with_comms):
    def parallelize(model):
        model[2].spare = nn.Parameter(model[2].bias.detach().clone())
        return model

    with pytest.raises(ParityError, match=r"(?s)gradient of '2.bias'.*holds it in '2.spare'"):
        check(parallelize)


def test_a_data_parallel_wrapper_may_have_parameters_of_its_own(with_comms):
    calls = []

    def parallelize(model):
        calls.append(model)
        model.scale = nn.Parameter(torch.ones(()), requires_grad=False)
        return nn.parallel.DistributedDataParallel(model)

    assert_parity(nn.Linear(2, 2), parallelize, torch.randn(1, 4, 2), lambda m, x: m(x).mean())
    assert len(calls) == 1


def test_a_parameter_that_no_rank_holds_is_named(with_comms):
    def parallelize(model):
        model[2].bias = None
        return model

    with pytest.raises(ParityError, match=r"^step 0 \(before training\): no rank holds '2.bias'"):
        check(parallelize)


def test_elements_that_no_rank_holds_are_counted(with_comms):
    def parallelize(model):
        model[0].weight = nn.Parameter(model[0].weight[:2])  # the same half on both ranks
        return model

    report = r"no rank holds all of '0.weight'\n  8 of 16 elements .* the first at \[2, 0\]"
    with pytest.raises(ParityError, match=report):
        check(parallelize)


CHANGES = {
    "halved": lambda flat: flat / 2,
    "shifted": lambda flat: flat + 1,
    "partly_halved": lambda flat: torch.cat([flat[:5] / 2, flat[5:]]),
    "cast": lambda flat: flat.bfloat16(),
    "drawn_anew": torch.randn_like,
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_that_are_not_plain_copies_point_to_parity_state(with_comms, change):
    def parallelize(model):
        module = Shuffled(model)
        module.flat = nn.Parameter(CHANGES[change](module.flat.detach()))
        return module

    with pytest.raises(ParityError, match=r"(?s)^step 0.*rescaled, cast.*parity_state\(\)"):
        check(parallelize)


def test_a_whole_weight_that_is_rescaled_points_to_parity_state(with_comms):
    def parallelize(model):
        model[0].weight.detach().mul_(0.5)
        return model

    with pytest.raises(ParityError, match=r"(?s)^step 0.*'0.weight'.*plain copies.*parity_state"):
        check(parallelize)


def test_a_weight_that_is_stored_less_one_is_said_to_be_no_copy(with_comms):
    def parallelize(model):
        model[2].bias.detach().sub_(1)
        return Shuffled(model)

    with pytest.raises(ParityError, match=r"The weights in 'flat' are not plain copies"):
        check(parallelize)


def test_ranks_that_were_not_seeded_alike_are_told_so(with_comms):
    with pytest.raises(ParityError, match=r"(?s)^step 0 .* on rank 1\n.*torch.manual_seed"):
        check(Shuffled, seed=with_comms.rank)


def all_on_rank_zero(model):
    return model if dist.get_rank() == 0 else nn.Identity()


def run_on_rank_zero(module, batch):
    if dist.get_rank() == 0:
        loss = module(batch).square().mean()
        loss.backward()
        return loss
    return None


def test_a_rank_may_hold_nothing(with_comms):
    check(all_on_rank_zero, forward_backward=run_on_rank_zero)


def test_a_rank_does_not_hold_what_it_moved_to_the_meta_device(with_comms):
    check(lambda m: m.to("meta") if with_comms.rank else m, forward_backward=run_on_rank_zero)


def test_parity_state_may_return_only_what_the_rank_holds(with_comms):
    calls = []

    def parallelize(model):
        calls.append(model)
        module = all_on_rank_zero(model)
        module.parity_state = lambda: {n: (p, p.grad) for n, p in module.named_parameters()}
        return module

    check(parallelize, forward_backward=run_on_rank_zero, optimizer=torch.optim.Adam)
    assert len(calls) == 1


def test_parity_state_must_return_whole_tensors(with_comms):
    def parallelize(model):
        model.parity_state = lambda: {n: (p[:2], None) for n, p in model.named_parameters()}
        return model

    with pytest.raises(ParityError, match=r"(?s)'0.weight'.*shape \[2, 4\].*whole weight"):
        check(parallelize)


def test_clipping_that_sees_only_local_shards_is_explained(with_comms):
    with pytest.raises(ParityError, match=r"(?s)the gradient norm.*no method clip_grad_norm_"):
        check(all_on_rank_zero, forward_backward=run_on_rank_zero, max_norm=0.1)


def test_a_norm_that_misses_a_small_share_of_the_gradients_is_caught(with_comms):
    def parallelize(model):
        model.clip_grad_norm_ = lambda top: (
            0.9995 * nn.utils.clip_grad_norm_(model.parameters(), top)
        )
        return model

    with pytest.raises(ParityError, match=r"^step 1: the gradient norm differs"):
        check(parallelize, max_norm=1.0)


def test_a_sync_that_runs_in_every_batch_of_a_step_is_explained(with_comms):
    def forward_backward(module, batch):
        loss = module(batch).square().mean()
        (loss / 2).backward()
        for parameter in module.parameters():
            dist.all_reduce(parameter.grad)
        return loss

    check(lambda model: model, forward_backward=forward_backward)
    with pytest.raises(ParityError, match=r"no method no_sync\(\)"):
        check(lambda model: model, forward_backward=forward_backward, accumulate=2)
