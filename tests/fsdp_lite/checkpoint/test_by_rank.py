"""What differs by rank comes back to its rank, and is refused where it has none to go to."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fsdp_lite import FSDP, full_state_dict, load_checkpoint, save_checkpoint
from fsdp_lite._checkpoint.values import digest
from pytest_distgpu import run


class Own(nn.Module):
    """A shared layer, and beside it whichever `parts` depend on `own`."""

    def __init__(self, own, parts):
        super().__init__()
        torch.manual_seed(0)
        self.shared = FSDP(nn.Linear(3, 3)) if dist.is_initialized() else nn.Linear(3, 3)
        self.expert, self.twin = nn.Linear(3, 3), nn.Linear(3, 3)
        self.twin.weight = self.expert.weight
        self.expert.weight.data += own * ("parameter" in parts)
        self.register_buffer("mean", torch.tensor(1.0 + own * ("buffer" in parts)))
        self.position = own * ("extra" in parts)

    def get_extra_state(self):
        return {"position": self.position}

    def set_extra_state(self, state):
        self.position = state["position"]


@pytest.mark.world_size(3, device="cpu")
def test_each_rank_gets_its_own_back(with_comms, kit, tmp_path):
    def job(own):
        model = Own(own, {"parameter", "buffer", "extra"})
        model.expert.requires_grad_(False)  # the optimizer has no gradients to compare
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + own)
        if own:  # rank 0's expert has no state
            optimizer.state[model.expert.weight] = {
                "step": torch.tensor(float(own)),
                "exp_avg": torch.full((3, 3), float(own)),
            }
        return model, optimizer

    saved, loaded = job(min(with_comms.rank, 1)), job(5)
    save_checkpoint(tmp_path, *saved)
    load_checkpoint(tmp_path, *loaded)
    kit.assert_identical(full_state_dict(loaded[0]), full_state_dict(saved[0]))
    kit.assert_identical(loaded[1].state_dict()["state"], saved[1].state_dict()["state"])
    assert loaded[1].param_groups[0]["lr"] == saved[1].param_groups[0]["lr"]


def test_at_another_size_only_buffers_may_differ(tmp_path):
    def save(comms):
        for part in ("parameter", "buffer", "extra"):
            save_checkpoint(tmp_path / part, Own(comms.rank, {part}))
        model = Own(0, {})
        save_checkpoint(tmp_path / "lr", model, torch.optim.SGD(model.parameters(), comms.rank))
        loader = nn.BatchNorm1d(1 + comms.rank)
        save_checkpoint(tmp_path / "loader", model, extra={"loader": loader})

    run(save, world_size=2, device="cpu")
    model = Own(5, {"buffer"})
    load_checkpoint(tmp_path / "buffer", model)
    assert model.mean == 1
    message = r"expert.weight differs by rank\n  model.twin.weight.*\n.*on 2 ranks.*not on 1"
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path / "parameter", model)
    with pytest.raises(ValueError, match="_extra_state differs by rank"):
        load_checkpoint(tmp_path / "extra", model)
    with pytest.raises(ValueError, match=r"param_groups\.0\.lr differs by rank"):
        load_checkpoint(tmp_path / "lr", model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match=r"extra\.loader differs by rank"):
        load_checkpoint(tmp_path / "loader", model, extra={"loader": nn.BatchNorm1d(1)})
    assert load_checkpoint(tmp_path / "loader", model)


@pytest.mark.world_size(2, device="cpu")
def test_stages_with_their_own_keys_and_shapes(with_comms, kit, tmp_path):
    def layers(numbers, seed=0):
        built = nn.ModuleDict()
        for number in numbers:
            torch.manual_seed(seed + number)
            built[f"layer{number}"] = nn.Linear(2, 2 + number)
        return built

    rank = with_comms.rank
    mine = [[0], [1, 2]][rank]
    for name, build in {
        "named": lambda seed: layers(mine, seed),
        "numbered": lambda seed: nn.Sequential(*layers(mine, seed).values()),
    }.items():
        saved, loaded = build(0), build(9)
        optimizers = [torch.optim.SGD(stage.parameters()) for stage in (saved, loaded)]
        save_checkpoint(tmp_path / name, saved, optimizers[0])
        load_checkpoint(tmp_path / name, loaded, optimizers[1])
        kit.assert_identical(loaded.state_dict(), saved.state_dict())

    whole = FSDP(layers(range(3), seed=9))
    load_checkpoint(tmp_path / "named", whole)
    kit.assert_identical(full_state_dict(whole), layers(range(3)).state_dict())
    with pytest.raises(ValueError, match=r"'layer2\.bias' is only in the checkpoint"):
        load_checkpoint(tmp_path / "named", layers([rank]))


@pytest.mark.world_size(4, device="cpu")
def test_experts_that_are_sharded_over_their_own_groups(with_comms, kit, tmp_path):
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])

    def build(seed, expert_group=group):
        torch.manual_seed(seed + with_comms.rank % 2)
        model = nn.Sequential(FSDP(nn.Linear(3, 3)), FSDP(nn.Linear(3, 3), expert_group))
        return model, torch.optim.Adam(model.parameters())

    def step(model, optimizer):
        model(torch.ones(3)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return full_state_dict(model)

    saved, loaded = build(0), build(7)
    step(*saved)
    save_checkpoint(tmp_path, *saved)
    load_checkpoint(tmp_path, *loaded)
    kit.assert_identical(step(*loaded), step(*saved))
    with pytest.raises(ValueError, match=r"1\.weight differs among ranks \[0, 1, 2, 3\]"):
        load_checkpoint(tmp_path, build(0, expert_group=None)[0])


@pytest.mark.world_size(4, device="cpu")
def test_one_group_does_not_replace_anothers_checkpoint(with_comms, tmp_path):
    group, _ = dist.new_subgroups(2)
    stage = FSDP(nn.Linear(2, 2), group)
    if with_comms.rank < 2:
        save_checkpoint(tmp_path, stage)
    dist.barrier()
    if with_comms.rank >= 2:
        with pytest.raises(FileExistsError, match=r"by ranks \[0, 1\].*a path of its own"):
            save_checkpoint(tmp_path, stage)


def test_a_digest_depends_on_the_value_alone():
    text, matrix = "shared text", torch.arange(6.0).view(2, 3)
    equal = [
        ([text, text], [text, " ".join(["shared", "text"])]),
        ({0, 8}, {8, 0}),
        (matrix.T, matrix.T.contiguous()),
        (matrix[1], matrix[1].clone()),
        (float("nan"), float("nan")),
    ]
    assert all(digest(one) == digest(other) for one, other in equal)
    different = [1, 1.0, "1", [1], (1,), {1: 1}, {1: 2}, [[1], 1], [[1, 1]], matrix, matrix.T]
    different += [matrix.view(3, 2), matrix.view(torch.int32), -matrix, torch.empty(0)]
    assert len(set(map(digest, different))) == len(different)
