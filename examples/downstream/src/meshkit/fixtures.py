"""A pytest plugin. A test that uses one of these fixtures runs on ranks, with no mark."""

import pytest

# torch is imported in the fixtures, so that runs which need none of them do not pay for it.


@pytest.fixture(scope="session")
def mesh(with_comms):
    """Two replicas, each sharded over half of the ranks."""
    from torch.distributed.device_mesh import init_device_mesh

    shape = (2, with_comms.world_size // 2)
    return init_device_mesh(with_comms.device.type, shape, mesh_dim_names=("replica", "shard"))


@pytest.fixture
def model(with_comms):
    """The same on every rank."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layers = torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
    return torch.nn.Sequential(*layers).to(with_comms.device)


@pytest.fixture
def sharded_model(model, mesh):
    import copy

    from torch.distributed.fsdp import fully_shard

    return fully_shard(copy.deepcopy(model), mesh=mesh)
