"""The ways from a sharded tensor to an array, a storage or a plain comparison."""

import pytest
import torch
from torch import nn

from fsdp_lite import FSDP


@pytest.mark.world_size(2, device="cpu")
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_write_to_an_array_is_not_lost(with_comms):
    model = FSDP(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def step():
        model(torch.ones(4)).sum().backward()
        optimizer.step()

    step()
    momentum = optimizer.state[model.weight]["momentum_buffer"]
    for tensor in (model.weight, model.weight[1], model.weight.grad, momentum):
        torch.from_numpy(tensor.detach().numpy()).zero_()
        with pytest.raises(RuntimeError, match=r"a copy of 'weight.*summon_full_params.*numpy"):
            step()
    with torch.inference_mode():
        kept = model.weight.numpy()
    step()
    torch.from_numpy(kept).zero_()
    with pytest.raises(RuntimeError, match="a copy of 'weight'"):
        model.state_dict()


def test_storages_and_comparisons(with_comms):
    plain = nn.Parameter(torch.eye(2, device=with_comms.device))
    weight = FSDP(nn.ParameterList([plain.detach().clone()]))[0]
    for use in (
        lambda storage: storage.fill_(0),
        lambda storage: storage.copy_(plain.untyped_storage()),
        lambda storage: storage.resize_(0),
        lambda storage: storage.__setitem__(0, 1),
        lambda storage: storage.tolist(),
    ):
        with pytest.raises(RuntimeError, match=r"memory of '0'.*local_shard"):
            use(weight.untyped_storage())
    for parameter in (weight, plain):
        torch.testing.assert_close(weight @ weight, parameter)
        with pytest.raises(AssertionError, match="not close"):
            torch.testing.assert_close(parameter, weight @ weight + 1)
