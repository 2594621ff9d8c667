"""Tensors in `extra=` that are sharded like the model's parameters load under any wrapping."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_lite import FSDP, load_checkpoint, local_shard, save_checkpoint


class State(dict):
    def state_dict(self):
        return dict(self)

    load_state_dict = dict.update


@pytest.mark.world_size(3)
def test_an_average_loads_on_other_ranks(with_comms, tmp_path):
    build = functools.partial(nn.Linear, 5, 3, device=with_comms.device)
    model, pair = FSDP(build()), dist.new_group([0, 1])
    average = nn.Parameter(model.weight.detach() / 2)
    average.note = "kept"
    saved = State(values=[average, average, model.bias.detach().double().cpu()], count=7)
    expected = [value.tolist() for value in saved["values"]]
    save_checkpoint(tmp_path / "average", model, extra={"average": saved})
    save_checkpoint(tmp_path / "row", model, extra={"row": State(row=average.detach()[0])})

    for other in [build(), *([FSDP(build(), pair)] if with_comms.rank < 2 else [])]:
        load_checkpoint(tmp_path / "average", other, extra={"average": (loaded := State())})
        weight, twin, bias = loaded["values"]
        assert [value.tolist() for value in loaded["values"]] == expected
        assert (loaded["count"], bias.dtype, bias.is_cpu) == (7, torch.float64, True)
        assert weight is twin and isinstance(weight, nn.Parameter)
        assert (weight.note, weight.requires_grad, weight.device) == ("kept", True, average.device)
        assert local_shard(weight).shape == local_shard(other.weight).shape
    if with_comms.rank < 2:
        with pytest.raises(ValueError, match=r"extra\.row differs by rank"):
            load_checkpoint(tmp_path / "row", other, extra={"row": State()})
