"""Triton kernels, which run in Triton's interpreter."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

pytestmark = pytest.mark.gpu


@triton.jit
def doubled(values):
    return 2 * values


@triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], key=["count"])
@triton.jit
def double_less_largest(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + at, at < count)
    tl.store(target + at, doubled(values) - tl.max(tl.load(source + tl.arange(0, 4))), at < count)


def launch(x):
    y = torch.empty_like(x)
    double_less_largest[lambda meta: (triton.cdiv(6, meta["BLOCK"]),)](x, y, 6)
    return y


def test_kernel():
    device = triton.runtime.driver.active.get_active_torch_device()
    assert launch(torch.arange(6.0, device=device)).tolist() == [-3, -1, 1, 3, 5, 7]


def test_a_cpu_tensor_is_refused():
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        launch(torch.ones(6))


@triton.jit
def mixture(source, target):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(source + at)
    product = tl.dot(x, x).to(tl.bfloat16)
    tl.store(target + at, tl.where(x < 0, -x, x + x) + product + tl.sum(x, 0)[None, :] + at % 2)


def test_bfloat16():
    x = torch.randint(-2, 3, (16, 16), device=0).bfloat16()
    mixture[(1,)](x, y := torch.empty_like(x))
    odd = torch.arange(16, device=0) % 2
    assert y.equal(torch.where(x < 0, -x, x + x) + x @ x + x.sum(0) + odd)


@triton.jit
def from_libdevice(values):
    tl.store(values, libdevice.tanh(tl.load(values)))


def test_libdevice():
    from_libdevice[(1,)](torch.ones(1, device=0))


def test_kernel_in_a_graph():
    x, graph = torch.zeros(6, device=0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = launch(x)
    x += 1
    graph.replay()
    assert y.tolist() == [1] * 6


def test_what_a_kernel_writes_can_race():
    x, y, side = torch.ones(6, device=0), torch.zeros(6, device=0), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        double_less_largest[(2,)](x, y, 6)
    x.sum()
    y.sum()


def test_kernel_in_compiled_code():
    assert torch.compile(launch, fullgraph=True)(torch.ones(6, device=0)).tolist() == [1] * 6
