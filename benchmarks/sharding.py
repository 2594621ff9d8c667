"""Time reshard and a tensor-parallel MLP step beside torch's DTensor, interleaved in one run.

python benchmarks/sharding.py [--world-size 2] [--rounds 60]
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import DeviceMesh

from fsdp_lite import Partial, ProcessMesh, Replicate, Shard, shard_tensor
from fsdp_lite.spmd import TensorSpec, trace
from pytest_distgpu import run

TARGET = 1.0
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
    local = tensor.to_local()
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


def on_rank(comms, rounds):
    torch.manual_seed(0)
    ranks = list(range(comms.world_size))
    meshes = ProcessMesh(ranks), DeviceMesh(comms.device.type, ranks)
    results = {}
    for size in (64, 1024):
        whole = torch.randn(size, size, device=comms.device)
        for source, target in MOVES:
            pair = reshard_pair(*meshes, whole, source, target)
            results[f"{source} to {target}, {size}x{size}"] = measure(pair, rounds, comms.device)
    for width in (64, 512):
        pair = mlp_pair(*meshes, width, comms.device)
        results[f"MLP step, width {width}"] = measure(pair, rounds, comms.device)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--world-size", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    results = run(on_rank, world_size=options.world_size, args=(options.rounds,), check=False)[0]
    print(f"{'case':40}{'ours ms':>10}{'DTensor ms':>12}{'ratio':>8}")
    for name, (ours, peer) in results.items():
        missed = f"  above the target of {TARGET}" if ours > TARGET * peer else ""
        print(f"{name:40}{ours * 1e3:10.3f}{peer * 1e3:12.3f}{ours / peer:8.2f}{missed}")


if __name__ == "__main__":
    main()
