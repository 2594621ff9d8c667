import pytest
import torch

from fsdp_lite import _collectives


@pytest.mark.world_size(1, 2, 3)
@pytest.mark.parametrize("algorithms", ["small", "large", "native"])
def test_gather_and_scatter(with_comms, monkeypatch, algorithms):
    if algorithms == "large":
        monkeypatch.setattr(_collectives, "_LARGE", 0)
    if algorithms == "native":  # the calls that NCCL gets, which gloo also has
        monkeypatch.setattr(_collectives, "_is_gloo", lambda group, device: False)
    rank, size = with_comms.rank, with_comms.world_size
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.complex64):
        for shape in [(), (0,), (5,), (3, 2)]:
            # By rank, then row; the rows are not contiguous.
            data = torch.randint(9, (*shape, size, size)).to(with_comms.device, dtype)
            data = data.movedim((-2, -1), (0, 1))
            gathering = _collectives.all_gather(data[rank, 0])
            scattering = _collectives.reduce_scatter(data[rank])
            overwriting = _collectives.reduce_scatter(data[rank].clone(), overwrite=True)
            for _ in range(2):
                assert torch.equal(overwriting.wait(), data[:, rank].sum(0))
                assert torch.equal(scattering.wait(), data[:, rank].sum(0))
                assert torch.equal(gathering.wait(), data[:, 0])
    with pytest.raises(ValueError, match=f"one row for each of {size} ranks"):
        _collectives.reduce_scatter(torch.ones(size + 1))
