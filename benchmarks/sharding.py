"""Time reshard and tensor-parallel steps beside torch's DTensor, interleaved in one run.

python benchmarks/sharding.py [--world-size 2] [--rounds 60] [--only TEXT]
"""

import argparse
import functools
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from scheduling import as_in_a_job
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.models.llama import modeling_llama as llama

from fsdp_lite import Partial, ProcessMesh, Replicate, Shard, shard_tensor
from fsdp_lite.spmd import TensorSpec, trace
from pytest_distgpu import run

TARGET = 1.0
BLOCK_TARGET = 0.8
BLOCKS = [(64, 32), (256, 128), (512, 256)]  # width and sequence length
PEER = {
    Shard(0): dt.Shard(0),
    Shard(1): dt.Shard(1),
    Replicate(): dt.Replicate(),
    Partial(): dt.Partial(),
}
MOVES = [
    (Shard(0), Replicate()),
    (Shard(1), Replicate()),
    (Shard(0), Shard(1)),
    (Partial(), Replicate()),
    (Partial(), Shard(0)),
    (Replicate(), Shard(0)),
]


def finished(tensor):
    """DTensor's collectives may still be running when it returns."""
    local = tensor.to_local() if isinstance(tensor, dt.DTensor) else tensor
    return local.wait() if hasattr(local, "wait") else local


def reshard_pair(mesh, peer_mesh, whole, source, target):
    ours = shard_tensor(whole, mesh, [source])
    local = ours.local_shards()[0].tensor.clone()
    peer = dt.DTensor.from_local(
        local, peer_mesh, [PEER[source]], shape=whole.shape, stride=whole.stride()
    )
    return (
        lambda: [ours.reshard([target]).local_shards()[0].tensor],
        lambda: [finished(peer.redistribute(peer_mesh, [PEER[target]]))],
    )


def mlp_pair(mesh, peer_mesh, width, device):
    shapes = {
        "x": ((64, width), Replicate()),
        "w1": ((4 * width, width), Shard(0)),
        "b1": ((4 * width,), Shard(0)),
        "w2": ((width, 4 * width), Shard(1)),
        "b2": ((width,), Replicate()),
    }
    specs, ours, peer = {}, {}, {}
    for name, (shape, placement) in shapes.items():
        whole = torch.randn(shape, device=device) / width**0.5
        specs[name] = TensorSpec(shape, [placement], requires_grad=True)
        ours[name] = shard_tensor(whole, mesh, [placement])
        peer[name] = dt.distribute_tensor(whole, peer_mesh, [PEER[placement]]).requires_grad_()

    def loss(x, w1, b1, w2, b2):
        y = F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2)
        if isinstance(y, dt.DTensor):  # as torch's RowwiseParallel does
            y = y.redistribute(peer_mesh, [dt.Replicate()])
        return y.square().mean()

    program = trace(loss, mesh, **specs)

    def our_step():
        value, grads = program.run(**ours)
        return [tensor.local_shards()[0].tensor for tensor in (value, *grads.values())]

    def peer_step():
        value = loss(**peer)
        grads = torch.autograd.grad(value, list(peer.values()))
        return [finished(value)] + [
            finished(
                grad if grad.placements == x.placements else grad.redistribute(None, x.placements)
            )
            for grad, x in zip(grads, peer.values(), strict=True)
        ]

    return our_step, peer_step


def block_pair(mesh, peer_mesh, attention, width, length, device):
    """transformers' Llama layer with grouped-query attention, on a batch of two."""
    config = llama.LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_attention_heads=8,
        num_key_value_heads=4,
        attn_implementation=attention,
    )
    layer = llama.LlamaDecoderLayer(config, 0)
    x = torch.randn(2, length, width)
    cos, sin = llama.LlamaRotaryEmbedding(config)(x, torch.arange(length)[None])
    mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
    columns = [f"self_attn.{name}_proj" for name in "qkv"] + ["mlp.gate_proj", "mlp.up_proj"]
    rows = ["self_attn.o_proj", "mlp.down_proj"]
    dims = {f"{name}.weight": int(name in rows) for name in columns + rows}

    def loss(call, x, cos, sin, mask):
        mask = mask if attention == "eager" else None  # the fused kernel is causal without one
        return call(x, attention_mask=mask, position_embeddings=(cos, sin)).square().mean()

    def traced(x, cos, sin, mask, **weights):
        def call(*args, **kwargs):
            return torch.func.functional_call(layer, weights, args, kwargs)

        return loss(call, x, cos, sin, mask)

    data = {"x": x.requires_grad_(), "cos": cos, "sin": sin, "mask": mask}
    specs, ours = {}, {}
    for name, whole in [*data.items(), *layer.named_parameters()]:
        placements = [Shard(dims[name]) if name in dims else Replicate()]
        specs[name] = TensorSpec(whole.shape, placements, whole.requires_grad)
        ours[name] = shard_tensor(whole.detach().to(device), mesh, placements)
    program = trace(traced, mesh, **specs)

    styles = {
        name: RowwiseParallel() if name in rows else ColwiseParallel() for name in columns + rows
    }
    peer = parallelize_module(layer.to(device), peer_mesh, styles)
    data = {name: tensor.to(device) for name, tensor in data.items()}

    def our_step():
        value, grads = program.run(**ours)
        return [tensor.local_shards()[0].tensor for tensor in (value, *grads.values())]

    def peer_step():
        value = loss(peer, **data)
        grads = torch.autograd.grad(value, [data["x"], *peer.parameters()])
        return [finished(tensor) for tensor in (value, *grads)]

    return our_step, peer_step


def measure(pair, rounds, device):
    """The median seconds of each, after checking that they agree."""
    for _ in range(3):
        torch.testing.assert_close(pair[0](), pair[1]())
    times = torch.zeros(2, rounds, dtype=torch.float64)
    for index in range(rounds):
        for side in (0, 1) if index % 2 else (1, 0):
            dist.barrier()
            start = time.perf_counter()
            pair[side]()
            if device.type == "cuda":
                torch.cuda.synchronize()
            times[side, index] = time.perf_counter() - start
    dist.all_reduce(times, dist.ReduceOp.MAX)  # a step is over when its last rank is done
    return [statistics.median(row) for row in times.tolist()]


def cases(meshes, device):
    """Each case's name, its target, and a function that builds its two sides."""
    for size in (64, 1024):
        whole = torch.randn(size, size, device=device)
        for source, target in MOVES:
            build = functools.partial(reshard_pair, *meshes, whole, source, target)
            yield f"{source} to {target}, {size}x{size}", TARGET, build
    for width in (64, 512):
        yield (
            f"MLP step, width {width}",
            TARGET,
            functools.partial(mlp_pair, *meshes, width, device),
        )
    for attention in ("eager", "sdpa"):
        for width, length in BLOCKS:
            build = functools.partial(block_pair, *meshes, attention, width, length, device)
            yield f"Llama {attention}, width {width}, length {length}", BLOCK_TARGET, build


def on_rank(comms, rounds, only):
    torch.manual_seed(0)
    ranks = list(range(comms.world_size))
    meshes = ProcessMesh(ranks), DeviceMesh(comms.device.type, ranks)
    return {
        name: (*measure(build(), rounds, comms.device), target)
        for name, target, build in cases(meshes, comms.device)
        if only.lower() in name.lower()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--world-size", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--only", default="", help="run the cases with this text in their name")
    options = parser.parse_args()
    arguments = (options.rounds, options.only)
    job = (on_rank, *arguments)
    results = run(as_in_a_job, world_size=options.world_size, args=job, check=False)[0]
    if not results:
        parser.error(f"no case has {options.only!r} in its name: try Shard, MLP or Llama")
    print(f"{'case':40}{'ours ms':>10}{'DTensor ms':>12}{'ratio':>8}")
    for name, (ours, peer, target) in results.items():
        missed = f"  above the target of {target}" if ours > target * peer else ""
        print(f"{name:40}{ours * 1e3:10.3f}{peer * 1e3:12.3f}{ours / peer:8.2f}{missed}")


if __name__ == "__main__":
    main()
