"""Each library trains a tiny model, and must end with the weights of one CPU process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import Schedule1F1B, SplitPoint, pipeline
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, rand
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.world_size(2, backend="nccl", timeout=120)
BATCH = torch.linspace(-1, 1, 16).reshape(4, 4)


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def train(model, batch, step=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        step() if step else model(batch).square().mean().backward()
        optimizer.step()
    return model


def assert_trained(model, **tolerances):
    with torch.no_grad():
        found = model(BATCH.cuda())
    assert found.is_cuda
    torch.testing.assert_close(found.cpu(), train(make_model(), BATCH)(BATCH), **tolerances)


@pytest.mark.parametrize("hook", [None, fp16_compress_hook], ids=["plain", "hook"])
def test_ddp(with_comms, rank, hook):
    model = DistributedDataParallel(make_model().cuda(), [rank], find_unused_parameters=True)
    if hook:
        model.register_comm_hook(None, hook)
    assert_trained(train(model, BATCH.chunk(2)[rank]), atol=1e-3 if hook else 1e-6, rtol=0)


@pytest.mark.parametrize("offload", [False, True])
def test_fsdp1(with_comms, rank, offload):
    options = {
        "auto_wrap_policy": ModuleWrapPolicy([nn.Linear]),
        "cpu_offload": CPUOffload(offload),
    }
    model = FullyShardedDataParallel(make_model(), device_id=rank, **options)
    assert_trained(train(model, BATCH.chunk(2)[rank]))


def test_fsdp2(with_comms, rank, tmp_path):
    model = make_model()
    for module in (model[0], model[2], model):
        fully_shard(module)
    blank = copy.deepcopy(train(model, BATCH.chunk(2)[rank]).state_dict())
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    dcp.load({name: value.zero_() for name, value in blank.items()}, checkpoint_id=tmp_path)
    model.load_state_dict(blank)
    assert_trained(model)


def test_tensor_parallel(with_comms):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(make_model(), init_device_mesh("cuda", (2,)), plan)
    assert model[0].weight.device == with_comms.device
    assert_trained(train(model, BATCH.cuda()))


def test_random_shards_differ(with_comms):
    torch.manual_seed(0)
    x = rand(2, 4, device_mesh=init_device_mesh("cuda", (2,)), placements=[Shard(0)]).full_tensor()
    assert x.is_cuda
    assert x[0].tolist() != x[1].tolist()


def test_dropout_on_a_dtensor_differs_by_shard(with_comms):
    torch.manual_seed(0)
    mesh = init_device_mesh("cuda", (2,))
    ones = DTensor.from_local(torch.ones(1, 256, device="cuda"), mesh, [Shard(0)])
    first, second = nn.functional.dropout(ones).full_tensor()
    assert 64 < (first == 0).sum() < 192
    assert not torch.equal(first, second)


def test_fsdp2_from_the_meta_device(with_comms):
    torch.manual_seed(0)
    layer = fully_shard(nn.Linear(4, 8, device="meta")).to_empty(device="cuda")
    layer.reset_parameters()
    first, second = layer.weight.full_tensor().chunk(2)
    assert 0 < first.abs().max() <= 0.5
    assert not torch.equal(first, second)


def attention_inputs():
    torch.manual_seed(0)
    inputs = [torch.randn(1, 2, 16, 8, device="cuda", dtype=torch.float16) for _ in range(3)]
    return inputs, nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)


def test_attention_over_sharded_heads(with_comms):
    (inputs, expected), mesh = attention_inputs(), init_device_mesh("cuda", (2,))
    sharded = [distribute_tensor(each, mesh, [Shard(1)]) for each in inputs]
    found = nn.functional.scaled_dot_product_attention(*sharded, is_causal=True)
    assert found.placements == (Shard(1),)
    torch.testing.assert_close(found.full_tensor(), expected)


def test_context_parallel(with_comms):
    (inputs, expected), mesh = attention_inputs(), init_device_mesh("cuda", (2,))
    with context_parallel(mesh, buffers=[*inputs, expected], buffer_seq_dims=[2] * 4):
        found = nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
        assert found.shape == (1, 2, 8, 8)
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


@pytest.mark.gpu(4)
@pytest.mark.filterwarnings("error::UserWarning")
def test_ddp_over_two_gpus(with_comms, rank):
    first, second = 2 * rank, 2 * rank + 1
    torch.cuda.set_device(first)
    model = make_model()
    model[0].to(first), model[2].to(second)
    model[2].register_forward_pre_hook(lambda _, args: args[0].to(second))
    train(DistributedDataParallel(model), BATCH.chunk(2)[rank].to(first))
    torch.testing.assert_close(model[2].bias.cpu(), train(make_model(), BATCH)[2].bias)


def test_pipeline(with_comms, rank):
    model = make_model().cuda()
    split = {"2": SplitPoint.BEGINNING}
    stage = pipeline(model, (BATCH[:2].cuda(),), split_spec=split).build_stage(
        rank, with_comms.device
    )
    schedule, batch = Schedule1F1B(stage, 2, nn.functional.mse_loss), BATCH.cuda()
    if rank == 0:
        train(stage.submod, None, lambda: schedule.step(batch))
    else:
        train(stage.submod, None, lambda: schedule.step(target=torch.zeros_like(batch)))
    model.load_state_dict(stage.submod.state_dict(), strict=False)
    for index, parameter in enumerate(model.parameters()):
        dist.broadcast(parameter.data, index // 2)
    assert_trained(model)


def test_lightning(rank, tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch):
            assert batch.device == torch.device("cuda", rank)
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(
        accelerator="gpu", devices=2, strategy="ddp", max_epochs=3, default_root_dir=tmp_path
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(BATCH, batch_size=2))
    assert dist.get_backend() == "nccl"
    assert_trained(module.model.cuda())


def test_accelerate(rank):
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="bf16")
    model = accelerator.prepare(make_model())
    batch = BATCH.chunk(2)[rank].to(accelerator.device)
    train(model, None, lambda: accelerator.backward(model(batch).square().mean()))
    assert (accelerator.distributed_type, accelerator.device.index) == ("MULTI_GPU", rank)
    assert_trained(model, atol=0.02, rtol=0)
