"""Dynamo, AOTAutograd and fake tensors on GPU tensors."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["inductor", "aot_eager", "cudagraphs"])
def test_compile(backend):
    def attend(x):
        y = F.scaled_dot_product_attention(x, x, layer(x), is_causal=True)
        return y.transpose(1, 2).reshape(4, 16).sum() + torch.compiler.is_compiling()

    layer, x = nn.Linear(8, 8).cuda(), torch.randn(1, 2, 4, 8, device=0)
    found, expected = torch.compile(attend, backend=backend, fullgraph=True)(x), attend(x) + 1
    grads = (torch.autograd.grad(each, layer.weight) for each in (found, expected))
    torch.testing.assert_close((found, next(grads)), (expected, next(grads)))


def test_inductor_takes_a_numpy_scalar_for_a_number():
    x = torch.tensor([1.0, 9.0], device=0, requires_grad=True)
    clamped = torch.compile(lambda x, most: x.clamp(max=most))(x, np.sqrt(4.0))
    assert (clamped.tolist(), torch.autograd.grad(clamped.sum(), x)[0].tolist()) == ([1, 2], [1, 0])


def test_flex_attention_with_backward():
    x = torch.randn(1, 1, 128, 16, device=0, requires_grad=True)
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 128, 128)
    found = torch.compile(flex_attention)(x, x, x, block_mask=mask)
    expected = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    grads = [torch.autograd.grad(each.sin().sum(), x) for each in (found, expected)]
    torch.testing.assert_close((found, grads[0]), (expected, grads[1]), atol=1e-4, rtol=1e-4)


def test_flex_attention_is_linear_in_the_length():
    x = torch.randn(1, 1, 1024, 16, device=0, requires_grad=True)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.compile(flex_attention)(x, x, x).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 1024 * 1024


def test_compiled_code_asks_for_properties():
    def scale(x):
        return x * torch.cuda.get_device_properties(0).warp_size

    assert torch.compile(scale, fullgraph=True)(torch.ones(1, device=0)).item() == 32


def test_export():
    layer, x = nn.Linear(2, 2).cuda(), torch.ones(1, 2, device=0)
    torch.testing.assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_fake_tensors():
    with torch._subclasses.FakeTensorMode():
        fake = torch.empty(2, 3, device=0)
        assert fake.copy_(fake + 1).t().contiguous()[0].device == torch.device("cuda", 0)
