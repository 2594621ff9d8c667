"""What an init function leaves out is refused, in every dtype."""

import pytest
import torch
from torch import nn

from fsdp_lite import FSDP

DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.complex64]


def with_table(dtype, size=2000):
    model = nn.Module()
    model.register_buffer("table", torch.empty(size, dtype=dtype, device="meta"), persistent=False)
    return model


@pytest.mark.world_size(1)
@pytest.mark.parametrize(
    "init",
    [id, lambda m: m.table[:-8].zero_(), lambda m: m.to_empty(device="cpu")],
    ids=["nothing", "a_part", "to_empty"],
)
def test_a_buffer_without_values_is_refused(with_comms, init):
    for dtype in DTYPES:
        with pytest.raises(ValueError, match=r"'table' was on the meta device.*gave it no value"):
            FSDP(with_table(dtype), param_init_fn=init)


@pytest.mark.world_size(1)
def test_every_value_is_accepted(with_comms):
    values = torch.arange(2000) % 256
    for dtype in DTYPES:
        model = FSDP(with_table(dtype), param_init_fn=lambda m: m.table.copy_(values))
        assert torch.equal(model.table.cpu(), values.to(dtype))
